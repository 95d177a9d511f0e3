import json

import pyarrow.parquet
import pytest

from jaxcomp.llm import batching, texts
from jaxcomp.llm.checkpoint import Checkpoint
from jaxcomp.llm.tokenizer import Tokenizer
from tests import tiny_llm

RECORDS = [
    {"text": "one"},
    {"text": " "},
    {"messages": [{"role": "u", "content": "two"}]},
    {"text": "x" * 30},
]
EXPECTED = ["one", "u: two\n", "x" * 10]


@pytest.fixture
def read(tmp_path):
    tokenizer = Tokenizer(Checkpoint(tiny_llm.write(tmp_path / "model")))

    def read(name, content=None):
        if content is not None:
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        return list(map(tokenizer.decode, texts.read(tmp_path / name, tokenizer, 3, 10)))

    return read


@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_text_and_json_lines_as_any_editor_saves_them(read, mark, newline):
    assert read("a.txt", mark + f"abcd{newline}" * 5) == ["abcd\nabcd\n"] * 2
    assert read("a.JSONL", mark + (2 * newline).join(map(json.dumps, RECORDS))) == EXPECTED


def test_parquet(read, tmp_path):
    rows = [{"text": None, "messages": None, **record} for record in RECORDS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read("a.parquet") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("cp1252") * 9, "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "Line 2 of .* is not JSON"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"prompt": "a"}', r"has the fields \['prompt'\]"),
        ("a.jsonl", '{"messages": [{"from": "a"}]}', "`role` and `content`"),
        ("a.jsonl", r'{"text": "\ud800"}', "Line 1 .* surrogate"),
        ("a.parquet", "text", "not a readable Parquet file"),
    ],
    ids=range(8),
)
def test_bad_files_are_named(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


def test_a_template_runs_in_a_sandbox(tmp_path):
    model = tiny_llm.write(tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(ValueError, match="unsafe"):
        Tokenizer(Checkpoint(model)).encode_chat([])


def test_batches_hold_every_token_once():
    sequences = [[n] * n for n in (1, 64, 65, 300, 299, 300, 300)]
    batches = batching.batches(sequences, 300)
    assert [batch.ids.shape for batch in batches] == [(2, 64), (1, 128), (3, 300), (3, 300)]
    rows = [ids[mask].tolist() for batch in batches for ids, mask in zip(*batch, strict=True)]
    assert list(filter(None, rows)) == sequences
