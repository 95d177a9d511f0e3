"""What an op says about itself: its kernels, a call of it, and the choice between them."""

import abc
import dataclasses
import functools
import importlib
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import numpy as np

from pallas_kernels import devices

# Runs one pass, as `run(function of the op's reference, *operands, **static options)`.
Run = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One way to run an op. It is hashable, so that it can be a static argument.

    Attributes:
        backend: "mosaic_gpu", "triton" or "tpu", which is also its module in the op's folder.
        tiles: Its tile sizes, as a frozen dataclass.
        other_tiles: Those that tuning tries as well.
        obstacle: Why it cannot take this call, if it cannot.
        capabilities: The only major compute capabilities that it is written for, if any.
        suits: Whether the call is large and regular enough for it to gain at all.
        gains: Whether to expect that it beats XLA, until that has been measured on the device.
        interpret: Whether it runs in the Pallas interpreter.
        forced: Whether to use it whatever platform the program is compiled for.
    """

    backend: str
    tiles: Any
    other_tiles: tuple[Any, ...] = ()
    obstacle: str | None = None
    capabilities: tuple[int, ...] | None = None
    suits: bool = True
    gains: bool = True
    interpret: bool = False
    forced: bool = False

    @property
    def platform(self) -> str:
        return devices.PLATFORMS[self.backend]

    @property
    def title(self) -> str:
        """Such as "Triton" or "Mosaic GPU, Hopper"."""
        generations = (devices.GENERATIONS[each] for each in self.capabilities or ())
        return ", ".join((devices.TITLES[self.backend], *generations))

    def obstacle_on(self, device: Any) -> str | None:
        """Why it cannot run, with this JAX and this device. None stands for the interpreter."""
        on_device = device and devices.device_obstacle(self.backend, device, self.capabilities)
        return on_device or devices.jax_obstacle(self.backend) or self.obstacle

    def in_place_of(self, reference: Callable[..., Any], **options: Hashable) -> Callable[..., Any]:
        """Returns the function that has the name of this one in the back end's module."""
        package = reference.__module__.rpartition(".")[0]
        own = getattr(importlib.import_module(f"{package}.{self.backend}"), reference.__name__)
        return functools.partial(own, tiles=self.tiles, interpret=self.interpret, **options)


def variations(tiles: Any, **values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the tile sizes that differ from these in one field, which takes one of `values`."""
    pairs = ((name, value) for name, each in values.items() for value in each)
    return tuple(dataclasses.replace(tiles, **{name: value}) for name, value in pairs)


class Case(abc.ABC):
    """A call of an op, without its arrays. Subclasses are frozen dataclasses."""

    @property
    @abc.abstractmethod
    def variant(self) -> str:
        """Names the op and the calls that share this one's tuning, as "packed_matmul, few"."""

    @property
    @abc.abstractmethod
    def size(self) -> str:
        """The operands, in words."""

    @property
    @abc.abstractmethod
    def tolerance(self) -> float:
        """The largest distance from the reference's result, as a share of its norm."""

    @property
    def flops(self) -> int:
        """Those of its matrix products."""
        return 0

    def bytes_moved(self, operands: Any, result: Any) -> int:
        """The least that it can read from device memory and write to it."""
        return sum(each.size * each.dtype.itemsize for each in jax.tree.leaves((operands, result)))

    @abc.abstractmethod
    def kernels(self) -> list[Kernel]:
        """The op's kernels, in the order in which they are tried."""

    @abc.abstractmethod
    def small(self) -> Self:
        """A quick call of the same kind, which spans several tiles and overhangs the last."""

    @abc.abstractmethod
    def operands(self, rng: np.random.Generator) -> tuple[Any, ...]:
        """Draws arrays on which right kernels agree. Those of `rng` may be traced."""

    @abc.abstractmethod
    def call(self, run: Run, *operands: Any) -> Any:
        """Runs each of the op's passes."""

    def values(self, result: Any, *operands: Any) -> Any:
        """Turns a result into numbers that can be compared."""
        return result

    def in_float(self, *operands: Any) -> tuple[Any, ...] | None:
        """The function, and then its operands, that would run had nothing been quantized."""
        return None
