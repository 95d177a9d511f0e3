"""Turns what a user names into Orbax's path type, on a disk or in a bucket."""

import os
import re
from collections.abc import Collection

from etils import epath

Location = str | os.PathLike[str]

# pathlib turns gs://bucket into gs:/bucket. One letter before the colon is a Windows drive.
_URL = re.compile(r"(?P<scheme>\w[\w+.-]+)://|(?P<collapsed>gs|s3|az|hf):/")


def locate(location: Location, verb: str, schemes: Collection[str]) -> epath.Path:
    """Returns an absolute path, or a URL with one of the schemes that the verb can reach."""
    text = os.fspath(location)
    if not (url := _URL.match(text)):
        local = os.path.realpath(os.path.expanduser(text))
        # epath reads a local folder such as /s3 or /hf as a bucket, unless it has a second slash.
        return epath.Path(local if str(epath.Path(local)) == local else os.sep + local)
    if url["collapsed"]:
        raise ValueError(f"{text} looks like a URL that pathlib took a slash from. Pass a string.")
    if url["scheme"] not in schemes:
        known = " or ".join(f"{scheme}://" for scheme in schemes)
        raise ValueError(
            f"{verb} cannot reach {text}. Use {known}, or a local path, such as one where the "
            "bucket is mounted."
        )
    if special := re.search(r"[*?\[#]", text):
        raise ValueError(
            f"{text} holds {special[0]}, which bucket clients read as a pattern or cut a name at. "
            "Choose another name."
        )
    path = epath.Path(text)
    try:
        path.exists()
    except ImportError as error:
        raise ValueError(f"{verb} cannot reach {text}: {error}") from error
    return path
