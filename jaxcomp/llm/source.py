"""The files of a model, from a folder or from the Hugging Face Hub."""

import glob
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# What a quantized copy keeps, beside its config and weights.
COMPANIONS = (
    *("added_tokens.json", "merges.txt", "special_tokens_map.json", "tokenizer.json"),
    *("tokenizer.model", "tokenizer_config.json", "vocab.json", "generation_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "USE_POLICY.md"),
)
INDEX = "model.safetensors.index.json"


class Source:
    """A model's folder. A model on the Hub brings its small files at once, and others on demand."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = os.fspath(model)
        self.folder = Path(model).expanduser()
        self._revision: str | None = None
        if self.folder.is_file():
            raise NotADirectoryError(f"{model} is a file. Name the model's folder.")
        if not self.folder.is_dir():
            self.folder = self._download(["config.json", INDEX, *COMPANIONS])
            self._revision = self.folder.name  # Later files must come from the same commit.
        if not (self.folder / "config.json").is_file():
            raise FileNotFoundError(
                f"{model} has no config.json, so it is not a Hugging Face model."
            )

    def fetch(self, names: Iterable[str]) -> None:
        """Brings those of the named files that exist."""
        missing = [glob.escape(name) for name in names if not (self.folder / name).exists()]
        if self._revision and missing:
            self._download(missing)

    def companions(self) -> list[Path]:
        """The small files that it has, relative to its folder."""
        found = (path for pattern in COMPANIONS for path in self.folder.glob(pattern))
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

    def _download(self, patterns: list[str]) -> Path:
        from huggingface_hub import errors, snapshot_download

        try:
            return Path(
                snapshot_download(self.name, revision=self._revision, allow_patterns=patterns)
            )
        except errors.HFValidationError:
            raise FileNotFoundError(f"There is no folder {self.name}.") from None
        except errors.GatedRepoError:
            raise PermissionError(
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                "and log in with `hf auth login`."
            ) from None
        except errors.RepositoryNotFoundError:
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a model on the Hugging Face Hub. Check the "
                "name and, if the model is private, log in with `hf auth login`."
            ) from None
        except Exception as error:  # The Hub's HTTP client raises types of its own.
            cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
            raise OSError(
                f"{self.name} is not a folder, and could not be downloaded from the Hugging Face "
                f"Hub: {cause}. Check the name, the connection and the free disk space."
            ) from error
