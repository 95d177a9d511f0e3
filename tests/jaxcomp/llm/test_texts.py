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


def test_messages_in_parts_and_null_fields(read):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    turns = {"role": "u", "content": parts}, {"role": "v", "content": None, "tool_calls": [{}]}
    lines = json.dumps({"text": None}), json.dumps({"messages": turns[:1]})
    assert read("a.jsonl", "\n".join([*lines, json.dumps({"messages": turns[1:]})])) == [
        "u: ab\n",
        "v: \n",
    ]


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
        ("a.jsonl", '{"messages": [{"role": "u", "value": "a"}]}', "`role` and `content`"),
        ("a.jsonl", '{"messages": [{"role": "u", "content": [{"image": 1}]}]}', "must be text"),
        ("a.jsonl", '{"messages": [], "tools": "[]"}', "must be lists"),
        ("a.json", '[{"text": "a"}]', "one object on each line"),
        ("a.json.gz", b"\x1f\x8b", "Unpack it"),
    ],
    ids=range(13),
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
