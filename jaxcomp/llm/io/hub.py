"""The files of a model, from a folder or from the Hugging Face Hub."""

import glob
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxcomp.llm.io import files
from jaxcomp.llm.io.checksums import REPORT
from jaxcomp.llm.progress import LOG
from jaxcomp.spelling import option

TOKENIZER = (
    *("added_tokens.json", "merges.txt", "special_tokens_map.json", "tokenizer.json"),
    *("tokenizer.model", "tokenizer_config.json", "vocab.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
LICENCES = "LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "USE_POLICY.md"
# The small files that come with the config. Saved progress holds a digest of them.
ESSENTIALS = *TOKENIZER, "generation_config.json", *LICENCES
INDEX, ADAPTER = "model.safetensors.index.json", "adapter_config.json"
GGUF = "model.gguf"


class Source:
    """A model's folder. A model on the Hub brings its small files at once, and others on demand.

    Args:
      model: a folder, or a name on the Hugging Face Hub.
      revision: a branch, tag or commit on the Hub. By default, the main branch.

    Attributes:
      commit: the Hub commit that all its files come from, or None for a folder.
      failure: why the Hub gave no more files, if the folder is only what its cache holds.
    """

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self.folder = os.fspath(model), files.local(model)
        self.failure: OSError | None = None
        self.commit: str | None = None
        self._revision = revision
        if revision is not None and not (isinstance(revision, str) and revision):
            raise ValueError(f"{option('revision')} is a branch, tag or commit, not {revision!r}.")
        is_result = (self.folder / GGUF).is_file() and not (self.folder / "config.json").exists()
        if is_result or (self.folder.is_file() and self.folder.suffix.lower() == ".gguf"):
            raise ValueError(
                f"{model} is a GGUF, which can be loaded and evaluated, but not quantized. Name "
                "the Hugging Face model that it was made from."
            )
        if self.folder.is_file():
            raise NotADirectoryError(f"{model} is a file. Name the model's folder, or a .gguf.")
        if self.folder.is_dir() and revision is not None:
            raise ValueError(
                f"{model} is a local folder, and only a model on the Hub has revisions. Leave out "
                f"{option('revision', revision)}."
            )
        if not self.folder.is_dir():
            try:
                self.folder = self._download([INDEX, ADAPTER, REPORT, "tekken.json", *ESSENTIALS])
            except OSError as error:
                self.folder = self._cached(error)
            self.commit = self.folder.name  # The cache names a snapshot by its commit.
        if not (self.folder / "config.json").is_file() and not self.is_adapter:
            hints = (f" For its GGUF, name {x}." for x in sorted(self.folder.glob("*.gguf")))
            raise FileNotFoundError(
                f"{model} has no config.json, so it is not a Hugging Face model.{next(hints, '')}"
            )

    @property
    def is_adapter(self) -> bool:
        """Whether it holds no model, but PEFT's changes to one."""
        return (self.folder / ADAPTER).is_file() and not (self.folder / "config.json").is_file()

    @property
    def is_published(self) -> bool:
        """Whether it came from the Hub, and so holds only what its authors ship with it."""
        return self.commit is not None

    def fetch(self, names: Iterable[str]) -> None:
        """Brings those of the named files that exist."""
        if missing := [glob.escape(name) for name in names if not (self.folder / name).exists()]:
            self.fetch_matching(missing)

    def fetch_matching(self, patterns: list[str], but: list[str] | None = None) -> None:
        if self.commit and not self.failure:
            try:
                self._download(patterns, but)
            except OSError as error:
                self._cached(error)

    def fetch_all(self, but: list[str]) -> None:
        from huggingface_hub import constants

        if self.commit and constants.HF_HUB_OFFLINE:
            LOG.info("Offline, so only the files of %s that are in the cache are used.", self.name)
        self.fetch_matching(["*"], but)

    def essentials(self, patterns: Iterable[str] = ESSENTIALS) -> list[Path]:
        """Those that it has, relative to its folder."""
        found = (path for pattern in patterns for path in self.folder.glob(pattern))
        return [path.relative_to(self.folder) for path in found if path.is_file()]

    def json(self, name: str) -> dict[str, Any]:
        """Returns a JSON file's object, which is empty if there is no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object.")
        return content

    def _cached(self, failure: OSError) -> Path:
        """Goes on with the files in the cache, which need not be all that the Hub has."""
        from huggingface_hub import try_to_load_from_cache

        revision = self.commit or self._revision
        try:
            names = "config.json", ADAPTER
            found = [try_to_load_from_cache(self.name, name, revision=revision) for name in names]
        except ValueError:  # No model can have this name.
            found = []
        if (config := next((path for path in found if isinstance(path, str)), None)) is None:
            raise failure
        self.failure = failure
        LOG.warning("%s Going on with the files in the cache.", failure)
        return Path(config).parent

    def _download(self, patterns: list[str], but: list[str] | None = None) -> Path:
        from huggingface_hub import errors, snapshot_download

        try:
            folder = snapshot_download(
                self.name,
                revision=self.commit or self._revision,
                allow_patterns=["config.json", *patterns],
                ignore_patterns=but,
            )
            return Path(folder)
        except errors.HFValidationError:
            raise FileNotFoundError(f"There is no folder {self.name}.") from None
        except errors.GatedRepoError:
            raise PermissionError(
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                "and log in with `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise FileNotFoundError(
                f"{self.name} has no branch, tag or commit {self.commit or self._revision!r} on "
                f"the Hugging Face Hub. Check {option('revision')}."
            ) from None
        except errors.RepositoryNotFoundError:
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a model on the Hugging Face Hub. Check the "
                "name and, if the model is private, log in with `hf auth login`."
            ) from None
        except Exception as error:  # The Hub's HTTP client raises types of its own.
            cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
            what = "" if self._revision is None else f"its revision {self._revision!r} "
            raise OSError(
                f"{self.name} is not a folder, and {what}could not be downloaded from the Hugging "
                f"Face Hub: {cause}. Check the name, the connection and the free disk space."
            ) from error
