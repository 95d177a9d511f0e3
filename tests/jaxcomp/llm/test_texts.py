import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import os
import tarfile
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pyarrow.parquet
import pytest

from jaxcomp.llm.data import batching, records, texts
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io.reader import Checkpoint
from tests import tiny_llm

RECORDS = [
    {"text": "one"},
    {"text": " "},
    {"messages": [{"role": "u", "content": "two"}]},
    {"text": "x" * 30},
]
EXPECTED = ["one", "u: two\n", "x" * 10]
CELLS = ["a, b; c", '"d"\te\nf', "g"]
CHAT = [{"role": "user", "content": "a\n\nb"}, {"role": "assistant", "content": "c"}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(Checkpoint(tiny_llm.write(tmp_path_factory.mktemp("texts") / "model")))


@pytest.fixture
def read(tokenizer, tmp_path):
    def read(name, content=None, column=None, length=10):
        if content is not None:
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        found = texts.read(tmp_path / name, tokenizer, 3, length, column)
        return list(map(tokenizer.decode, found))

    return read


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def zipped(member):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(member, "text")
    return data.getvalue()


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


def test_windows_go_on_past_the_first_read(tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text(tiny_llm.TEXT * 8)
    windows = texts.sequences(tmp_path / "a.txt", tokenizer, 1, 100)
    assert "".join(map(tokenizer.decode, windows)) == tiny_llm.TEXT * 8


@pytest.mark.parametrize("name", ["a.json", "a.txt", "a", "a.csv"])
def test_json_in_any_shape_and_under_any_name(read, monkeypatch, name):
    monkeypatch.setattr(records, "_CHUNK", 3)
    assert read(name, json.dumps(RECORDS)) == read(name, json.dumps(RECORDS, indent=2)) == EXPECTED
    assert read(name, "\n".join(json.dumps(each, indent=1) for each in RECORDS)) == EXPECTED
    assert read(name, json.dumps({"version": 1, "data": RECORDS})) == EXPECTED
    assert read(name, json.dumps(["one", "", "two"])) == ["one", "two"]


@pytest.mark.parametrize(("suffix", "library"), [(".GZ", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_files(read, suffix, library):
    assert read("a.json" + suffix, library.compress(json.dumps(RECORDS).encode())) == EXPECTED
    assert read("a.csv" + suffix, library.compress(b"id,text\n1,one")) == ["one"]
    assert read("a.txt", library.compress(b"0123456789")) == ["0123456789"]


def test_a_pipe(tokenizer):
    out, into = os.pipe()
    os.write(into, gzip.compress(b'{"text": "one"}'))
    os.close(into)
    assert texts.read(Path(f"/dev/fd/{out}"), tokenizer, 3, 10) == [tokenizer.encode("one")]
    os.close(out)


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.tsv", "\t")])
@pytest.mark.parametrize("top", ["", "\ufeff", "sep=;\r\n", "An export\r\n\r\n"])
def test_tables_as_spreadsheets_save_them(read, name, delimiter, top):
    expected = [cell.replace("\t", "?") for cell in CELLS]  # The tokenizer has no tab.
    rows = [["id", "url", " Text"], [], *([7, "http://x", cell] for cell in CELLS), ["", "", ""]]
    assert read(name, top + table(rows, delimiter=delimiter)) == expected
    assert read(name, top + table([row[2:] for row in rows], delimiter=delimiter)) == expected
    assert read(name, top + table(rows, delimiter=delimiter), "url") == ["http://x"] * 3


def test_odd_tables(read):
    limit = csv.field_size_limit()
    assert read("a.csv", "text,id\n" + "x" * (limit + 1) + ",1") == ["x" * 10]
    assert csv.field_size_limit() == limit
    assert read("a.tsv", 'id\ttext\n1\t"a" b\n2\t"c\n') == ['"a" b', '"c']
    assert read("a.csv", 'id, text\n1, "a, b"\n2, c') == ["a, b", "c"]
    assert read("a.txt", "id\tbody\n1\tone\n", "body") == ["one"]


def test_the_column_is_found_or_asked_for(read):
    assert read("a.csv", ",date,review\n0,2020-01-01 10:00,good\n") == ["good"]
    assert read("a.jsonl", '{"label": 1, "sentence": "good"}') == ["good"]
    both = "title,body\nfirst,second\n"
    assert read("a.csv", both, "body") == ["second"]
    with pytest.raises(ValueError, match=r"\['title', 'body'\].*`column`"):
        read("a.csv", both)
    with pytest.raises(ValueError, match=r"no column 'text'.*\['title', 'body'\]"):
        read("a.csv", both, "text")


@pytest.mark.parametrize(
    "record",
    [
        CHAT,
        {"conversation": CHAT},
        {"conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]},
        {"instruction": "a", "input": "b", "output": "c"},
        {"instruction": "a\n\nb", "context": "", "response": "c"},
    ],
    ids=range(5),
)
def test_every_layout_of_a_chat_gives_the_same_text(read, record):
    expected = "user: a\n\nb\nassistant: c\n"
    assert read("a.jsonl", json.dumps(record), length=99) == [expected]
    assert read("a.json", json.dumps([record] * 2), length=99) == [expected] * 2
    if isinstance(record, dict):
        cells = [each if isinstance(each, str) else json.dumps(each) for each in record.values()]
        content = table([["system", *record], ["s", *cells]])
        assert read("a.csv", content, length=99) == ["system: s\n" + expected]


def test_alpaca_with_a_history_and_without_a_template(read, tokenizer, monkeypatch):
    record = json.dumps({"instruction": "c", "output": "d", "history": [["a", "b"]]})
    assert read("a.json", record, length=99) == ["user: a\nassistant: b\nuser: c\nassistant: d\n"]
    monkeypatch.setattr(tokenizer, "has_template", False)
    assert read("a.json", record) == ["a\n\nb\n\nc\n\nd"]


PROSE = [
    *(("a.md", start) for start in ["<s>", "<div>", "[1] A note", "{braces}", '["Aye"] he said']),
    ("a.md", '{\n"title": "A post"\n}\n[![badge](a)](b)'),
    ("a.md", '<meta name="a" content="b">\n<p align="center">'),
    ("a.md", "<title>A post</title>\n# Its <body> tag"),
    ("a.md", "| id | text |\n|---|---|\n"),
    ("a.txt", '["Hello", she said]\n'),
    ("a.txt", '["Hello", "again"] she said'),
    ("a.txt", "Images, text, sound\nAll are data, in a way.\n"),
    ("a.txt", "Text, as we know it, is old.\nOne, two, three.\n"),
    ("a.txt", "conversation,\nand more,\n"),
    ("a.py", '{"a": 1}\n'),
    ("a.py", '{"a": None}\n'),
    ("europarl.pt", "Bom dia"),
    ("news.ps", "News"),
]


@pytest.mark.parametrize(("name", "start"), PROSE, ids=range(len(PROSE)))
def test_prose_is_not_taken_for_markup_or_records(read, tokenizer, name, start):
    ids = tokenizer.encode(text := start + "x" * 30)
    assert read(name, text, length=len(ids)) == [tokenizer.decode(ids)]


@pytest.mark.parametrize("name", ["a.txt", "train"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_is_known_by_its_header(read, name, delimiter):
    for header in ["id", "Text"], ["", "text"], ["Row number", "review"]:
        content = table([header, *enumerate([*CELLS, "words"])], delimiter=delimiter)
        assert read(name, "\ufeff" + content) == read("a.csv", content)
        assert read(name)[::2] == CELLS[::2]


def test_records_longer_than_the_first_bytes_are_known(read):
    long = "x" * 70_000
    assert read("a.txt", json.dumps({"text": long})) == ["x" * 10]
    assert read("a.txt", table([["text", "id"], ["one", 1], [long, 2]])) == ["one", "x" * 10]


def test_rows_with_a_role_are_not_one_chat(read):
    rows = [{"role": "user", "content": word, "text": word.upper()} for word in ("one", "two")]
    assert read("a.json", json.dumps(rows)) == ["ONE", "TWO"]
    assert read("a.json", json.dumps({"data": rows}), "content") == ["one", "two"]
    with pytest.raises(ValueError, match=r"\['role', 'content'\].*`column`"):
        read("a.json", json.dumps([{"role": "engineer", "content": "one"}] * 2))


BAD_FILES = [
    ("a.txt", "café".encode("cp1252") * 9, "not UTF-8"),
    ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
    ("a.csv", "text\na".encode("utf-16"), "not UTF-8"),
    ("a.jsonl", '{"text": "a"}\n{"text": ', "Line 2 of .* is not JSON"),
    ("a.json", '[{"text": "a"}\n\n', "Line 3 of .* is not JSON"),
    ("a.jsonl", "[" * 100_000, "nested too deeply"),
    ("a.jsonl", '{"text": "' + "a" * 200_000, "over 131,072 characters"),
    ("a.jsonl", '{"prompt": "aa", "reply": "bb"}', r"has the fields \['prompt', 'reply'\]"),
    ("a.jsonl", '{"id": 1}\n{"text": "aa"}', r"Line 1 .* has the fields \['id'\]"),
    ("a.jsonl", '{"messages": [{"from": "a"}]}', "`role` and `content`"),
    ("a.jsonl", r'{"text": "\ud800"}', "Line 1 .* surrogate"),
    ("a.jsonl", r'[{"role": "user", "content": "\ud800"}]', "Line 1 .* surrogate"),
    ("a.parquet", "text", "not a readable Parquet file"),
    ("a.jsonl", '{"messages": [{"role": "u", "value": "a"}]}', "`role` and `content`"),
    ("a.jsonl", '{"messages": [{"role": "u", "content": [{"image": 1}]}]}', "must be text"),
    ("a.jsonl", json.dumps({"messages": CHAT, "tools": 1}), "`tools` must be a list"),
    ("a.json", '["a", 1]', r"\(item 2\): the text must be a string"),
    ("a.json.gz", b"\x1f\x8b", "damaged or incomplete"),
    ("a.csv", "id,text\n1,a\n2,b, c\n", "Line 3 .* 3 fields, but the header has 2"),
    ("a.csv", 'id,text\n1,"a\n2,b\n', "Line 2 .* Check its quotes"),
    ("a.csv", "text,Text\na,b\n", "names a column twice"),
    ("a.csv", "1,No header\n2,at all\n", "`column`"),
    ("a.csv", "Reviews\nid,review\n1,good\n", "the header has 1"),
    ("a.txt", '{"text": "a"}\n{"text": b}\n{"text": "c"}', "Line 2 of .* is not JSON"),
    ("a.txt", '{"text": a}\n{"text": "b"}\n{"text": "c"}', "Line 1 of .* is not JSON"),
    ("a.txt", '[{"text": "a"} {"text": "b"}, {"text": "c"}]', "Line 1 of .* is not JSON"),
    ("a.txt", "question,answer\nWhy,Because\n", "`column`"),
    ("a.pt", zipped("data.pkl"), "a pickle"),
    ("a.ps", "%!PS-Adobe", "is PostScript"),
    ("a.txt", '<meta charset="utf-8"><title>A</title>\n<body>', "is HTML.*without the tags"),
    ("a.HTM", "<p>text", "is HTML"),
    ("a.txt", "\ufeff<!-- saved -->\n<!DOCTYPE html>", "is HTML"),
    ("a.csv", '<?xml version="1.0"?><a/>', "is XML"),
    ("a", "%PDF-1.7", "is a PDF"),
    ("a.txt", r"{\rtf1 text}", "is an RTF"),
    ("a.json", '{"cells": [{"source": "a"}]}', "is a Jupyter notebook"),
    ("a.txt", zipped("word/document.xml"), "is a Word"),
    ("a.csv", zipped("xl/workbook.xml"), "is an Excel"),
    ("a.epub", zipped("a"), "is an EPUB"),
    ("a.jsonl", zipped("a"), "ZIP archive.*Unpack"),
    ("a.gz", gzip.compress(tarfile.TarInfo("a").tobuf()), "tar archive"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_bad_files_are_named(read, monkeypatch, name, content, message):
    monkeypatch.setattr(records, "_LONGEST", 2**17)
    with pytest.raises(ValueError, match=message):
        read(name, content)


def test_batches_hold_every_token_once():
    sequences = [[n] * n for n in (1, 64, 65, 300, 299, 300, 300)]
    batches = batching.batches(sequences, 300)
    assert [batch.ids.shape for batch in batches] == [(2, 64), (1, 128), (3, 300), (3, 300)]
    rows = [ids[mask].tolist() for batch in batches for ids, mask in zip(*batch, strict=True)]
    assert list(filter(None, rows)) == sequences


IDS = np.arange(5, 35).reshape(3, 10)
MASK = np.arange(10) >= np.array([[0], [4], [7]])  # Padded on the left.
REAL = [row[mask].tolist() for row, mask in zip(IDS, MASK, strict=True)]


def test_python_data_gives_the_tokens_of_the_same_records_in_a_file(tokenizer, tmp_path):
    rows = [*RECORDS, "bare", CHAT, [5, 6, 7], {"input_ids": [8, 9], "attention_mask": [1, 0]}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = texts.read(tmp_path / "a.jsonl", tokenizer, 7, 10)
    assert [*map(tokenizer.decode, expected[:3])] == EXPECTED and expected[5:] == [[5, 6, 7], [8]]
    for data in rows, tuple(rows), itertools.cycle(rows):
        assert texts.read(data, tokenizer, 7, 10) == expected
    assert texts.read(CHAT, tokenizer, 7, 10) == [expected[4]]


def test_token_arrays(tokenizer, read):
    flat = IDS.ravel()
    for data in IDS, jnp.asarray(IDS), list(IDS), [IDS[:1], IDS[1:]], flat, itertools.count(5):
        assert texts.read(data, tokenizer, 3, 10) == IDS.tolist()
    assert texts.read(flat, tokenizer, 9, 12) == flat[:24].reshape(2, 12).tolist()
    batch = {"input_ids": IDS, "attention_mask": MASK}
    rows = [{"input_ids": ids, "attention_mask": m} for ids, m in zip(IDS, MASK, strict=True)]
    for data in batch, [batch], rows:
        assert texts.read(data, tokenizer, 3, 10) == REAL
    cells = table([["input_ids", "attention_mask"], ["[5, 6]", "[0, 1]"]])
    assert read("a.csv", cells) == [tokenizer.decode([6])]


def test_datasets_and_tensors(tokenizer):
    datasets, torch = map(pytest.importorskip, ("datasets", "torch"))
    columns = {"a": CELLS, "b": ["x", "y", "z"], "input_ids": IDS, "attention_mask": MASK}
    data = datasets.Dataset.from_dict(columns)
    for each in data, data.to_iterable_dataset(), data.with_format("numpy"):
        assert [*map(tokenizer.decode, texts.read(each, tokenizer, 3, 10, "b"))] == columns["b"]
        assert texts.read(each, tokenizer, 3, 10) == REAL
    assert texts.read(data["b"], tokenizer, 3, 10) == [*map(tokenizer.encode, columns["b"])]
    assert texts.read(torch.tensor(IDS), tokenizer, 3, 10) == IDS.tolist()
    with pytest.raises(TypeError, match=r"DatasetDict with the keys \['train'\].*its splits"):
        texts.read(datasets.DatasetDict(train=data), tokenizer, 3, 10)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Some text. " * 99, "no file 'Some text.*as a list of strings"),
        ([[1, 2], [3, 96]], "Item 2 of the data: it has the token id 96.* 0 to 95"),
        ([[1, -100]], "token id -100"),
        (np.ones((2, 4)), "must be integers, and one is 1.0"),
        ([{"input_ids": [1, 2], "attention_mask": [1]}], "a 0 or a 1 for each of the 2"),
        ([{"a": "words", "b": "words"}], r"\['a', 'b'\].*`column`"),
        ([Path("a.txt")], "must be a string, and has the type .*Path"),
        (pyarrow.table({"text": CELLS}), "Table. Pass one of its columns"),
        ({"a", "b"}, "order changes"),
        (b"text", "not of the type bytes"),
        (3, "not of the type int"),
        (itertools.repeat(""), "empty ones in a row"),
    ],
    ids=itertools.count(),
)
def test_bad_python_data_is_named(tokenizer, monkeypatch, data, message):
    monkeypatch.setattr(texts, "_MOST_EMPTY", 99)
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        texts.read(data, tokenizer, 3, 10)


def test_gemma_starts_every_window_with_its_start_token(tmp_path):
    model = tiny_llm.write(tmp_path / "model", model_type="gemma2")
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    own = Tokenizer(Checkpoint(model))
    windows = texts.read(model / "text.txt", own, 3, 10, None)
    assert [(len(ids), ids[0]) for ids in windows] == [(10, 0)] * 3
    assert "".join(map(own.decode, windows)) == tiny_llm.TEXT[:27]
