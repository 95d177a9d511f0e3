"""Saves and loads a model at any stage of compression.

A folder holds one Orbax checkpoint, `jaxcomp-N`. A save completes number N + 1 before it deletes N,
so a save that is killed leaves one of them whole.
"""

import os
import re

import jax
from etils import epath
from jax.experimental import multihost_utils
from orbax.checkpoint import v1 as ocp

from jaxcomp.checkpoint import identity, manifest
from jaxcomp.checkpoint.manifest import VERSION, Manifest
from jaxcomp.graph.model import Compressed, as_compressed
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Apply

_ENTRY = re.compile(r"jaxcomp-(\d+)(\.orbax-checkpoint-tmp.*)?")


def _folder(directory: str | os.PathLike[str]) -> epath.Path:
    folder = epath.Path(directory).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, not a folder.")
    return folder


def _entries(folder: epath.Path) -> list[re.Match[str]]:
    """Returns the saves in a folder, unfinished ones included, from oldest to newest."""
    matches = (
        _ENTRY.fullmatch(path.name) for path in (folder.iterdir() if folder.exists() else ())
    )
    return sorted(filter(None, matches), key=lambda match: int(match[1]))


def save(directory: str | os.PathLike[str], apply: Apply, params: PyTree) -> None:
    """Writes a model's arrays and settings, but none of its code.

    An earlier save in the folder is replaced, and other files are left alone. With several
    processes, all of them must call this.

    Args:
      directory: a folder, which is created if need be.
      apply: the model, as a verb returned it, or an uncompressed one.
      params: its parameters.
    """
    settings, arrays = manifest.encode(as_compressed("save", apply, params), params)
    folder = _folder(directory)
    earlier = _entries(folder)
    multihost_utils.sync_global_devices("jaxcomp.save")
    number = int(earlier[-1][1]) + 1 if earlier else 0
    ocp.save(folder / f"jaxcomp-{number}", arrays, custom_metadata=settings.to_metadata())
    if jax.process_index() == 0:
        for entry in earlier:
            (folder / entry[0]).rmtree()


def load(
    directory: str | os.PathLike[str],
    original_apply: Apply,
    *,
    like: PyTree = None,
    verify: bool = True,
) -> tuple[Apply, PyTree]:
    """Reads what `save` wrote.

    Args:
      directory: the folder.
      original_apply: the function of the uncompressed model, at its full width.
      like: that model's params, real or abstract. Needed only if they hold nodes other than dicts,
        lists and tuples.
      verify: check that `original_apply` is the model that was compressed, by calling it once.

    Returns:
      The model and its parameters, as they were saved.

    Raises:
      FileNotFoundError: if the folder holds no finished save.
      ValueError: if the save is damaged, too new, or for another model.
    """
    if isinstance(original_apply, Compressed) or not callable(original_apply):
        raise TypeError("load takes the uncompressed model's function, apply(params, *inputs).")
    folder = _folder(directory)
    finished = [entry[0] for entry in _entries(folder) if not entry[2]]
    if not finished:
        raise FileNotFoundError(f"{folder} holds no model that jaxcomp.save finished writing.")
    path = folder / finished[-1]
    try:
        metadata = ocp.checkpointables_metadata(path).custom_metadata
        if (version := metadata["jaxcomp_version"]) == VERSION:
            settings = Manifest.from_metadata(metadata)
            arrays = ocp.load(path, settings.empty_arrays())
            settings.check(arrays)
    except Exception as error:  # Orbax and TensorStore raise many types.
        raise ValueError(f"The checkpoint {path} is damaged or unreadable: {error}") from error
    if version != VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this jaxcomp reads {VERSION}. Upgrade it."
        )

    model, params = manifest.decode(settings, arrays, original_apply, like)
    if (
        verify
        and settings.identity
        and (how := identity.difference(settings.identity, model, params))
    ):
        raise ValueError(f"The checkpoint {folder} is for another model than the one given: {how}")
    return model if model.is_needed_for(params) else original_apply, params
