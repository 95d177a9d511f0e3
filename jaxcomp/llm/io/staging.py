"""Writes a checkpoint shard by shard, in a folder from which it moves only when it is complete."""

import contextlib
import errno
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxcomp.llm.io import checksums, destination, files, safetensors
from jaxcomp.llm.io.checksums import REPORT
from jaxcomp.llm.io.files import write_json
from jaxcomp.llm.io.hub import GGUF, INDEX, LICENCES, Source
from jaxcomp.spelling import option

FOLDERS = "model", "shards", "replaced", "joined"
_CONFIG, _COPIED = "config.json", "copied.json"
# What a job computes, and what a kill leaves of it. All else is known by its checksum.
_COMPUTED = re.compile(
    rf"model-\d{{5}}-of-\d{{5}}\.safetensors|\.tmp\w{{6}}|({INDEX}|{REPORT})(\.tmp)?"
)
_RECORD = re.compile(rf"(\d+\.json|{_COPIED})(\.tmp)?|copying|{_CONFIG}(\.tmp)?")


class Staging:
    """A checkpoint that is being written in a workspace. Shard 0 holds what is outside the blocks.

    Each finished shard has a record of its checksum, its tensors and its layers' reports.
    """

    def __init__(self, workspace: Path, shards: int) -> None:
        self._folder, self._records, self._replaced, self._joined = (workspace / x for x in FOLDERS)
        self._shards, self._result = shards, self._folder

    def _name(self, shard: int) -> str:
        return f"model-{shard + 1:05}-of-{self._shards:05}.safetensors"

    def _record(self, shard: int) -> dict[str, Any]:
        return json.loads((self._records / f"{shard}.json").read_bytes())

    def _copied(self) -> dict[str, str]:
        """The checksums of the config and the companions."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self._records / _COPIED).read_bytes()))
        return {}

    def _small(self) -> list[str]:
        return [name for name in files.visible(self._folder) if not _COMPUTED.fullmatch(name)]

    def finished(self) -> int:
        """The number of consecutive shards, from shard 0, that have a record."""
        count = 0
        while (self._records / f"{count}.json").exists():
            count += 1
        return count

    def check(self, companions: Mapping[str, Path]) -> None:
        """Refuses a staging folder that someone has added to or edited."""
        small, recorded = self._small(), self._copied()
        if unlisted := small and not recorded:  # Then the originals vouch for their copies.
            recorded = {n: files.digest(companions[n]) for n in small if n in companions}
            recorded |= files.digests(self._folder, [_CONFIG])
        destination.require_unchanged(self._folder, small, recorded)
        if unlisted:
            self._records.mkdir(exist_ok=True)
            write_json(self._records / _COPIED, recorded)

    def start(self, config: Mapping[str, Any], companions: Mapping[str, Path]) -> None:
        """Writes all but the weights. A file appears only whole, and after its checksum."""
        for folder in (self._folder, self._records):
            folder.mkdir(exist_ok=True)
        write_json(self._records / _CONFIG, config)
        originals = {_CONFIG: self._records / _CONFIG, **companions}
        write_json(self._records / _COPIED, {n: files.digest(p) for n, p in originals.items()})
        for name, original in originals.items():
            files.sync(copy := shutil.copyfile(original, self._records / "copying"))
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            copy.replace(self._folder / name)

    def keep(self, shards: int, out: Path) -> None:
        """Checks the first shards, and deletes all else, such as what a kill left half written."""
        for shard in range(shards):
            path = self._folder / self._name(shard)
            with contextlib.suppress(OSError, ValueError, KeyError):
                if not path.exists():  # A kill may have come while the shards were moving.
                    shutil.copy(out / path.name, path)
                if files.digest(path) == self._record(shard)["sha256"]:
                    continue
            raise ValueError(
                f"{path} is missing or damaged. Pass {option('restart', True)} to start again."
            )
        for shard in range(shards, self._shards):  # No record may outlive its shard.
            (self._records / f"{shard}.json").unlink(missing_ok=True)
        self._delete({*map(self._name, range(shards))})

    def discard(self) -> None:
        """Deletes what is staged and the result that it replaced, but for files not ours."""
        (self._records / "0.json").unlink(missing_ok=True)  # From here on, none is finished.
        self._delete(set())
        for path in [*self._records.glob("*")]:
            if _RECORD.fullmatch(path.name):
                path.unlink()
        shutil.rmtree(self._replaced, ignore_errors=True)  # Each file was checked as it went in.
        shutil.rmtree(self._joined, ignore_errors=True)
        for folder in (self._folder, self._records):
            files.prune(folder)

    def _delete(self, kept: set[str]) -> None:
        recorded = self._copied()
        found = files.digests(self._folder, recorded.keys() & self._small())
        names = [name for name in found if found[name] == recorded[name]]
        names += [path.name for path in self._folder.glob("*") if _COMPUTED.fullmatch(path.name)]
        for name in {*names} - kept:
            (self._folder / name).unlink()
        files.prune_parents(self._folder, recorded)

    def scratch(self) -> BinaryIO:
        """A nameless file on the same disk."""
        return tempfile.TemporaryFile(dir=self._records)

    def write_shard(
        self,
        shard: int,
        contents: Mapping[str, ArrayLike],
        layers: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """Writes tensors by name, reads them back, and records them with the layers' reports."""
        path = self._folder / self._name(shard)
        arrays = {key: np.asarray(tensor, order="C") for key, tensor in contents.items()}
        try:
            save_file(arrays, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from None
        shutil.copymode(self._folder / _CONFIG, path)  # It starts private.
        files.sync(path)
        stored = safetensors.header(path)
        if not all(stored[name].holds(array) for name, array in arrays.items()):
            raise OSError(errno.EIO, f"{path} does not read back as it was written")
        sizes = {name: array.nbytes for name, array in arrays.items()}
        record = {"sha256": files.digest(path), "bytes": sizes, "layers": layers}
        write_json(self._records / f"{shard}.json", record)

    def read_shard(self, shard: int) -> dict[str, safetensors.Tensor]:
        """The tensors of a finished shard, in the order given. `keep` checks their checksum."""
        stored = safetensors.header(self._folder / self._name(shard))
        return {name: stored[name] for name in self._record(shard)["bytes"]}

    def layers(self) -> list[dict[str, Any]]:
        """The reports of the layers in all shards."""
        return [layer for shard in range(self._shards) for layer in self._record(shard)["layers"]]

    def finish(self, report: Mapping[str, Any]) -> dict[str, Any]:
        """Writes the index and the report, reads everything back, and returns the whole report."""
        records = {self._name(shard): self._record(shard) for shard in range(self._shards)}
        places = {tensor: name for name, record in records.items() for tensor in record["bytes"]}
        size = sum(sum(record["bytes"].values()) for record in records.values())
        write_json(self._folder / INDEX, {"metadata": {"total_size": size}, "weight_map": places})
        digests = {name: record["sha256"] for name, record in records.items()}
        digests |= files.digests(self._folder, [INDEX])
        whole = self._seal({**report, "bytes": size, "layers": self.layers()}, digests)
        safetensors.locate(Source(self._folder))  # As any reader would, with every checksum.
        return whole

    def join(self, report: Mapping[str, Any], write: Callable[[Path], None]) -> dict[str, Any]:
        """Like `finish`, for a result of one file, which `write` makes of the shards.

        Only the licences go with it. The shards stay, so that a kill costs no more than this step.
        """
        shutil.rmtree(self._joined, ignore_errors=True)
        self._joined.mkdir()
        write(path := self._joined / GGUF)
        files.sync(path)
        for name in self._copied().keys() & LICENCES:
            files.sync(shutil.copyfile(self._folder / name, self._joined / name))
        whole = checksums.sealed(
            {**report, "bytes": path.stat().st_size, "layers": self.layers()},
            files.digests(self._joined, files.visible(self._joined)),
        )
        write_json(self._joined / REPORT, whole)
        self._result = self._joined
        return whole

    def amend(self, report: dict[str, Any], out: Path) -> dict[str, Any]:
        """Brings the small files of the result in `out` up to date, and returns its report."""
        if GGUF in report["sha256"]:  # All that it holds of them is in the job's fingerprint.
            return report
        present = {n: digest for n, digest in report["sha256"].items() if (out / n).exists()}
        weights = {name: digest for name, digest in present.items() if _COMPUTED.fullmatch(name)}
        if weights | self._copied() == present:
            return report
        report = self._seal(report, weights)
        self.publish(out)
        return report

    def _seal(self, report: Mapping[str, Any], digests: Mapping[str, str]) -> dict[str, Any]:
        copied = self._copied()
        destination.require_unchanged(self._folder, [*{*self._small(), *copied}], copied)
        write_json(self._folder / REPORT, whole := checksums.sealed(report, {**digests, **copied}))
        return whole

    def holds_replaced(self) -> bool:
        """Whether files that `publish` moved out of the destination are still here."""
        return bool(files.visible(self._replaced))

    def publish(self, out: Path) -> None:
        """Moves the finished checkpoint to `out`. If that fails, `out` is put back as it was."""
        shutil.rmtree(self._replaced, ignore_errors=True)
        destination.publish(self._result, out, self._replaced)
