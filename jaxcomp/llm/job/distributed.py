"""The devices and hosts that share a job, and how arrays get on and off them."""

import contextlib
import os
import socket
import zlib
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxcomp.graph import hosts
from jaxcomp.llm.io.derived import Lazy
from jaxcomp.spelling import option


def connect() -> int:
    """Meets the other hosts, and returns how many of them run on this machine, itself included."""
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise ValueError(unjoined(jax.process_count()))
    own = zlib.crc32(os.fsencode(socket.gethostname())) >> 1
    return hosts.from_each_host(own).count(own)


def unjoined(count: int) -> str:
    return (
        f"This is one of the {count} hosts of a pod, and they have not been joined. Run the "
        f"command on each with --hosts {count}, its own --host-index, and as --coordinator the "
        "ADDRESS:PORT of host 0. In Python, call jax.distributed.initialize first."
    )


def choose_devices(count: int | None) -> list[jax.Device]:
    """Takes as many from each host. By default that is all its accelerators, or one CPU device."""
    sharers, present = jax.process_count(), jax.device_count()
    count = count or (sharers if jax.default_backend() == "cpu" else present)
    if count > present:
        raise ValueError(f"{option('devices')} is {count}, but JAX finds {present}.")
    if count % sharers:
        raise ValueError(f"{sharers} hosts cannot share {count} devices evenly.")
    return [d for host in range(sharers) for d in jax.local_devices(host)[: count // sharers]]


class Cluster:
    """Devices that split every array by its first axis.

    A lone one is JAX's default device, unless it is `pinned`.
    """

    def __init__(self, devices: list[jax.Device], pinned: bool = False) -> None:
        self.mesh = Mesh(np.array(devices), ("devices",)) if len(devices) > 1 else None
        self._pinned = devices[0] if pinned else None

    def in_force(self) -> contextlib.AbstractContextManager[Any]:
        return jax.set_mesh(self.mesh) if self.mesh else contextlib.nullcontext()

    def read(self, tensor: Lazy) -> jax.Array:
        """Reads only the rows that this host's devices hold. A vector goes to all of them."""
        if self.mesh is None:
            return self.put(tensor.read()).block_until_ready()
        splits = len(tensor.shape) > 1 and tensor.shape[0] % self.mesh.size == 0
        sharding = NamedSharding(self.mesh, jax.P("devices") if splits else jax.P())

        def read(index: Any) -> np.ndarray:
            return tensor.rows(index[0]).read()

        return jax.make_array_from_callback(tensor.shape, sharding, read).block_until_ready()

    def put(self, rows: np.ndarray) -> jax.Array:
        """Returns the array of which these are this host's rows."""
        if self.mesh is None:
            with jax.default_device(self._pinned):
                return jax.device_put(rows)
        sharding = NamedSharding(self.mesh, jax.P("devices"))
        return jax.make_array_from_process_local_data(sharding, rows)


def own_rows(whole: np.ndarray) -> np.ndarray:
    return np.split(whole, jax.process_count())[jax.process_index()]


def local_rows(array: jax.Array) -> np.ndarray:
    """The inverse of `Cluster.put`."""

    def read(shard: Any) -> np.ndarray:
        # An array keeps what NumPy reads from an accelerator, so NumPy gets a passing copy.
        on_cpu = shard.device.platform == "cpu"
        return np.asarray(jax.device_put(shard.data, shard.device, may_alias=on_cpu))

    parts = [*map(read, sorted(array.addressable_shards, key=lambda s: s.index[0].start))]
    return np.concatenate(parts) if parts[1:] else parts[0]
