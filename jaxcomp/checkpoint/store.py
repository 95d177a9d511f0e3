"""Saves and loads a model at any stage of compression."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Sharding

from jaxcomp.checkpoint import arrays, fingerprint, manifest, saves
from jaxcomp.checkpoint.locations import Location, locate
from jaxcomp.checkpoint.manifest import VERSION, Manifest
from jaxcomp.checkpoint.shardings import shardings_of
from jaxcomp.checkpoint.tree_json import Slot
from jaxcomp.graph.compressed import Compressed, as_compressed
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Apply
from jaxcomp.numerics import learned


def _folder(directory: Location, verb: str) -> epath.Path:
    # Orbax would take any other scheme for the name of a local folder when it writes the arrays.
    folder = locate(directory, verb, ["gs"])
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, not a folder.")
    return folder


def save(directory: Location, apply: Apply, params: PyTree) -> None:
    """Writes a model's arrays and settings, but none of its code.

    An earlier save in the folder is deleted once this one has been read back. Nothing else is. With
    several processes, all of them must call this, and each writes its own shards.

    Args:
      directory: a folder, local or `gs://`, which is created if need be.
      apply: the model, as a verb returned it, or an uncompressed one.
      params: its parameters.

    Examples:
      >>> jaxcomp.save("out/model", apply, params)
    """
    write(directory, apply, params, {})


def write(
    directory: Location, apply: Apply, params: PyTree, modes: dict[str, dict[str, bool]]
) -> None:
    """Does what `save` does, and records the flags of an NNX module's submodules."""
    folder = _folder(directory, "save")
    settings, values = manifest.encode(as_compressed("save", apply, params).settled(params), params)
    path = saves.begin(folder)
    try:
        arrays.write(path, values, dataclasses.replace(settings, modes=modes).to_metadata())
    except Exception:
        if jax.process_index() == 0:
            with contextlib.suppress(OSError):  # The next save clears what is left.
                saves.discard(path)
        raise
    saves.finish(path)


def load(
    directory: Location,
    original_apply: Apply,
    *,
    like: PyTree = None,
    shardings: PyTree = None,
    verify: bool = True,
) -> tuple[Apply, PyTree]:
    """Reads what `save` wrote. With several processes, all of them must call this.

    Args:
      directory: the folder, local or `gs://`.
      original_apply: the function of the uncompressed model, at its full width.
      like: that model's params, real or abstract. Needed only if they hold nodes other than dicts,
        lists and tuples.
      shardings: where the arrays go: one sharding, or a tree of them like the uncompressed or the
        saved params, or a prefix of that. A packed weight is split as its float form would be. An
        axis that its devices do not divide, as after `shrink`, is replicated. By default all goes
        to the default device.
      verify: check that `original_apply` is the model that was compressed, by calling it once.

    Returns:
      The model and its parameters, as they were saved.

    Raises:
      FileNotFoundError: if the folder holds no finished save.
      ValueError: if the save is damaged, too new, or for another model.

    Examples:
      >>> apply, params = jaxcomp.load("out/model", original_apply)
    """
    if isinstance(original_apply, Compressed) or not callable(original_apply):
        raise TypeError("load takes the uncompressed model's function, apply(params, *inputs).")
    return Saved(directory).load(original_apply, like, shardings, verify)


class Saved:
    """The newest save in a folder.

    Attributes:
      settings: its manifest.
    """

    def __init__(self, directory: Location) -> None:
        folder = _folder(directory, "load")
        if (path := saves.newest(folder)) is None:
            raise FileNotFoundError(f"{folder} holds no model that jaxcomp.save finished writing.")
        self._path = path
        with self._reading():
            metadata = arrays.read_metadata(path)
            self._version = metadata["jaxcomp_version"]
        if self._version not in range(1, VERSION + 1):
            raise ValueError(
                f"{path} has format version {self._version}, and this jaxcomp reads up to "
                f"{VERSION}. Upgrade it."
            )
        with self._reading():
            self.settings = Manifest.from_metadata(metadata)

    def load(
        self, original: Apply, like: PyTree, shardings: PyTree, verify: bool
    ) -> tuple[Apply, PyTree]:
        """Returns the model and its parameters. See `jaxcomp.load`."""
        model, slots = manifest.decode(self.settings, original, like)
        leaves = jax.tree.leaves(slots)
        places: list[Any] = [None] * len(leaves)
        if shardings is not None:
            places = jax.tree.leaves(shardings_of(model, slots, shardings))
        pairs = zip(leaves, places, strict=True)
        stored = self._read({slot: place for slot, place in pairs if isinstance(slot, Slot)})
        params = jax.tree.map(lambda x: stored[x] if isinstance(x, Slot) else x, slots)
        if self._version == 1:
            weights, plain = model.split(params)
            held = {k: {r: learned.from_plain(s) for r, s in v.items()} for k, v in plain.items()}
            params = model.join(weights, held)
        recorded = self.settings.identity
        if verify and recorded and (how := fingerprint.difference(recorded, model, params)):
            raise ValueError(
                f"The checkpoint {self._path.parent} is for another model than the one given: {how}"
            )
        return model if model.is_needed_for(params) else original, params

    def _read(self, places: Mapping[Slot, Sharding | None]) -> dict[Slot, jax.Array]:
        apart = {
            slot.name: jax.ShapeDtypeStruct(slot.shape, slot.dtype, sharding=place)
            for slot, place in places.items()
            if slot.start is None
        }
        with self._reading():
            if self._version > 1:  # Version 1 has only joined arrays, and no receipt.
                saves.check(self._path)
            joined = dict(arrays.read(self._path, self.settings.joined()))
            self.settings.check(joined)
            whole = {
                name: x if isinstance(x, jax.Array) else jax.device_put(x)
                for name, x in arrays.read(self._path, apart)
            }

        def leaf(slot: Slot, place: Sharding | None) -> jax.Array:
            if slot.start is None:
                return whole[slot.name]
            values = joined.get(slot.name, np.zeros(0, slot.dtype))
            values = values[slot.start : slot.start + slot.size].reshape(slot.shape)
            array = (
                jax.make_array_from_callback(slot.shape, place, values.__getitem__)
                if place
                else jax.device_put(values)
            )
            return jax.random.wrap_key_data(array, impl=slot.key) if slot.key else array

        return {slot: leaf(slot, place) for slot, place in places.items()}

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many types.
            message = f"The checkpoint {self._path} is damaged or unreadable: {error}"
            raise ValueError(message) from error
