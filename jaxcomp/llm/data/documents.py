"""Opens a file of text, and tells its kind from its first bytes and its name."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxcomp.llm.data import layouts

# How many bytes are looked at before a file is read.
_HEAD = 2**16
_COMPRESSIONS = {rb"\x1f\x8b": gzip, rb"BZh\d1AY&SY": bz2, rb"\xfd7zXZ\0": lzma}
_COMPRESSED = ".gz", ".gzip", ".bz2", ".xz"
# Corpora are named by their language, as Portuguese and Pashto are by these.
_LANGUAGES = ".pt", ".ps"
# A first line of names, with one of these among them, is a table's header.
_COLUMNS = layouts.COLUMNS | {"id", "label", "title", "body", "content"}
_COLUMNS |= {"prompt", "question", "review", "sentence"}
_NAME = re.compile(r"[\w.:-]+( [\w.:-]+){0,2}")


class Kind(NamedTuple):
    """A kind of file. It has one of the suffixes, or first bytes that match `start`.

    Attributes:
      hint: for a kind that is refused, what to do instead.
    """

    name: str
    suffixes: str
    start: bytes | None = None
    hint: str | None = None


_SPACE = rb"(?:\xef\xbb\xbf)?\s*"
# What may come before a page of HTML, but before Markdown too.
_PROLOGUE = rb"<\?xml\b.*?>|<!--.*?-->|<(?:meta|link)\b.*?>|<(title|style|script)\b.*?</\1>"
_STRING = rb'"(?:[^"\\\n]|\\.)*+'
_AS_TEXT = "Save its text as .txt."
_WITHOUT_MARKUP = "Save its text, without the tags, as .txt."
_AS_TABLE = "Save it as CSV, JSON Lines or Parquet."
_UNPACK = "Unpack it first."

TEXT = Kind("plain text", "")
CSV = Kind("CSV", ".csv")
TSV = Kind("TSV", ".tsv .tab")
PARQUET = Kind("Parquet", ".parquet .pq", rb"PAR1\x15")
JSON = Kind(
    "JSON",
    ".json .jsonl .jsonlines .ndjson",
    _SPACE
    + rb'(?:(?:\[\s*){0,2}\{\s*%s"\s*:|\[\s*%s(?:"\s*,|"\s*\]\s*\Z|\Z))' % (_STRING, _STRING),
)
_KINDS = (
    Kind("a Jupyter notebook", ".ipynb", _SPACE + rb'\{\s*"cells":\s*\[\s*\{', _AS_TEXT),
    Kind(
        "HTML",
        ".html .htm .xhtml .mhtml .mht",
        rb"(?is)%s(?>(?:%s)\s*)*</?(!doctype html|html|head|body)\b" % (_SPACE, _PROLOGUE),
        _WITHOUT_MARKUP,
    ),
    Kind("XML", ".xml .svg .rss", _SPACE + rb"<\?xml\b", _WITHOUT_MARKUP),
    Kind("a PDF", ".pdf", rb"%PDF-\d", _AS_TEXT),
    Kind("PostScript", ".ps .eps", rb"%!PS", _AS_TEXT),
    Kind("an RTF document", ".rtf", rb"\{\\rtf", _AS_TEXT),
    Kind("a Word document", ".doc .docx", rb"(?s)PK\x03\x04.*word/document\.xml", _AS_TEXT),
    Kind("an Excel workbook", ".xls .xlsx .xlsm .xlsb", rb"(?s)PK\x03\x04.*xl/work", _AS_TABLE),
    Kind("a PowerPoint presentation", ".ppt .pptx", None, _AS_TEXT),
    Kind("an OpenDocument file", ".odt .ods .odp", None, "Save it as .txt or CSV."),
    Kind("an EPUB book", ".epub", None, _AS_TEXT),
    Kind("an email", ".eml .mbox .msg", None, _AS_TEXT),
    Kind("a file of subtitles", ".srt .vtt", None, _AS_TEXT),
    Kind("a web archive", ".warc .wet", rb"WARC/\d", _AS_TEXT),
    Kind("a Microsoft Office file", "", rb"\xd0\xcf\x11\xe0", "Save it as .txt or CSV."),
    Kind("an Arrow file", ".arrow .feather", rb"ARROW1\0|\xff\xff\xff\xff", _AS_TABLE),
    Kind("an SQLite database", ".sqlite .sqlite3", rb"SQLite format 3\0", _AS_TABLE),
    Kind(
        "a file of arrays or a pickle", ".npy .npz .pt .pkl .pickle .safetensors", None, _AS_TABLE
    ),
    Kind("an image", ".png .jpg .jpeg .gif .webp", rb"\x89PNG|\xff\xd8\xff", _AS_TEXT),
    Kind("a ZIP archive", ".zip", rb"PK\x03\x04", _UNPACK),
    Kind("a tar archive", ".tar .tgz", rb"(?s).{257}ustar(\0|  \0)", _UNPACK),
    Kind("a 7z or RAR archive", ".7z .rar", rb"7z\xbc\xaf|Rar!\x1a", _UNPACK),
    Kind("compressed with Zstandard", ".zst .zstd", rb"\x28\xb5\x2f\xfd", _UNPACK),
    *(PARQUET, JSON, CSV, TSV),
)


class Document(NamedTuple):
    """An open file, decompressed. `head` is its first bytes, and `file.buffer` gives them all."""

    path: Path
    kind: Kind
    head: bytes
    file: io.TextIOWrapper

    def text(self) -> io.TextIOWrapper:
        if b"\0" in self.head:
            raise not_text(self.path, "it holds NUL bytes")
        return self.file


def not_text(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is not UTF-8 text ({cause}). Save it as UTF-8.")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Document]:
    """Opens a file once, so that it may be a pipe, and names what goes wrong as it is read."""
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"There is no file {path}.")
    with contextlib.ExitStack() as stack:
        data: Any = stack.enter_context(path.open("rb", _HEAD))
        for start, library in _COMPRESSIONS.items():
            if re.match(start, data.peek()):
                data = stack.enter_context(io.BufferedReader(library.open(data), _HEAD))
                break
        try:
            head = data.peek()
            file = stack.enter_context(io.TextIOWrapper(data, "utf-8-sig"))
            yield Document(path, _kind(path, head), head, file)
        except UnicodeDecodeError as error:
            raise not_text(path, error.reason) from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):
                raise
            raise ValueError(f"{path} is damaged or incomplete: {error}.") from None


def _kind(path: Path, head: bytes) -> Kind:
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix
    if suffix in _LANGUAGES and b"\0" not in head:
        suffix = ""
    text = head.decode("utf-8-sig", "replace")
    by_name = [kind for kind in _KINDS if suffix in kind.suffixes.split()]
    by_content = [kind for kind in _KINDS if kind.start and re.match(kind.start, head)]
    if JSON in by_content and not _is_json(text):
        by_content.remove(JSON)
    # Where a name is refused it says more than the content, which may be any ZIP or JSON.
    kind = next(iter([each for each in by_name if each.hint] + by_content + by_name), TEXT)
    if kind.hint:
        raise ValueError(f"{path} is {kind.name}, which is not read. {kind.hint}")
    return _delimited(text) if kind == TEXT else kind


def _is_json(head: str) -> bool:
    """Whether text that starts like JSON goes on like it, as front matter and code do not."""
    try:
        end = json.JSONDecoder().raw_decode(head := head.lstrip())[1]
    except RecursionError:
        return True
    except json.JSONDecodeError as error:
        # The head may end within a record. Damaged records are left for their reader to name.
        cut = error.msg.startswith("Unterminated") or error.pos > len(head) - len(r"\ud800\udc00")
        return cut or bool(re.search(r'\A\[\s*\{|\n\{"', head))
    return bool(re.match(r'[\s\ufeff,]*(\Z|[\[{][\s\[{]*("|\Z))', head[end:]))


def _delimited(head: str) -> Kind:
    """CSV or TSV if a header is followed by rows with all its fields, and otherwise plain text."""
    for delimiter, kind in (",", CSV), (";", CSV), ("\t", TSV):
        reader = csv.reader(io.StringIO(head, None), delimiter=delimiter, skipinitialspace=True)
        header, *rows = [*itertools.islice(filter(None, reader), 5)] or [[]]
        names = [name.strip().lower() for name in header]
        if (
            len(names) > 1
            and _COLUMNS.intersection(names)
            and all(map(_NAME.fullmatch, names if names[0] else names[1:]))  # pandas' index.
            and all(len(row) >= len(names) for row in rows[:-1] or rows)  # The last may be cut.
        ):
            return kind
    return TEXT
