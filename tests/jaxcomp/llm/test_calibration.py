import json

import numpy as np
import pytest

from jaxcomp.llm.data import calibration, own_text, repeats, texts
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.progress import silently
from tests import tiny_llm
from tests.tiny_llm import TEXT

LINES = [TEXT[start : start + 50] for start in range(0, 2000, 50)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return Checkpoint(tiny_llm.write(tmp_path_factory.mktemp("calibration") / "model"))


@pytest.fixture
def choose(checkpoint, tmp_path):
    tokenizer = Tokenizer(checkpoint)

    def choose(content, length=64):
        (tmp_path / "a").write_text(content if isinstance(content, str) else json.dumps(content))
        data = calibration.from_text(tmp_path / "a", tokenizer, 4, length)
        return *([*map(tokenizer.decode, part)] for part in data[:2]), data.held_out

    return choose


def chats(prompts):
    return [
        [{"role": "system", "content": prompt}, {"role": "user", "content": line}]
        for prompt, line in zip(prompts, LINES, strict=False)
    ]


@pytest.mark.parametrize(
    "records",
    [
        chats([TEXT[:100]] * 40),
        chats([TEXT[:42]] * 8),
        chats([TEXT[:100], TEXT[100:200], TEXT[200:300]] * 4),
        chats([f"{number} {TEXT[:100]}" for number in range(40)]),
        [TEXT[:60] + line for line in LINES],
        chats([f"{TEXT[:25]} {number**3} {TEXT[25:100]}" for number in range(40)]),
        [f"Day {number}. {TEXT[:100]}{line}" for number, line in enumerate(LINES)],
        [[{"role": "user", "content": f"{n} {TEXT[:100]}{line}"}] for n, line in enumerate(LINES)],
        [TEXT[-39:] + line for line in LINES],
        [TEXT[number % 2 :: 2][:45] + line for number, line in enumerate(LINES)],
    ],
    ids=[
        "long",
        "nearly as long",
        "several",
        "numbered",
        "text",
        "mid",
        "day",
        "user",
        "most",
        "two",
    ],
)
def test_records_that_cutting_makes_alike_are_refused(choose, checkpoint, tmp_path, records):
    with pytest.raises(ValueError, match=r"share a prefix.*raise `length`"):
        choose(records)
    with pytest.raises(ValueError, match="share a prefix"):
        texts.read(tmp_path / "a", Tokenizer(checkpoint), 32, 64)
    assert len({*choose(records, 256)[0]}) == 4


def test_a_few_such_records_are_left_out(choose):
    long = [TEXT[-70:] + line for line in LINES[:2]]
    assert choose([*long, *LINES]) == ([long[0][:64], *LINES[:3]], LINES[3:7], True)


def test_a_few_records_with_a_shorter_prefix_are_kept(choose):
    records = [*LINES[:2], *(TEXT[-40:] + line for line in LINES[2:4]), *LINES[4:]]
    assert choose(records) == ([record[:64] for record in records[:4]], LINES[4:8], True)


def test_records_that_are_alike_uncut_are_kept_but_not_held_out(choose):
    for length in 64, 256:
        records = [f"{TEXT[:30]}{number}{TEXT[30:90]}" for number in range(40)]
        first = [record[:length] for record in records[:4]]
        assert choose(records, length) == (first, first, False)


def test_repeated_tokens_are_those_in_a_run_seen_before():
    rng, seen, runs = np.random.default_rng(0), repeats.Seen(), set()
    for size in rng.integers(16, 200, 60):
        tokens = (rng.random(size) < 0.2).astype(int) * 150_000
        own, expected = [tuple(tokens[i : i + 16]) for i in range(size - 15)], np.zeros(size, bool)
        for i, run in enumerate(own):
            expected[i : i + 16] |= run in runs
        np.testing.assert_array_equal(seen.repeated(tokens.tolist()), expected)
        seen.add(tokens.tolist())
        runs.update(own)
    short = repeats.Seen([[1, 2]])
    assert short.repeated([1, 2]).all() and not short.repeated([1, 2, 0]).any()


def test_held_out_text_is_new(choose):
    assert choose(LINES) == (LINES[:4], LINES[4:8], True)
    nearly = LINES[0][:45] + "!"
    assert choose([*LINES[:4] * 3, nearly, LINES[4], *LINES[4:]]) == (LINES[:4], LINES[4:8], True)
    assert choose(LINES[:4] * 3) == (LINES[:4], LINES[:4], False)
    assert not choose(TEXT[:150] * 9)[2]  # Its windows differ, but only in where they start.


@pytest.mark.parametrize(("count", "held_out"), [(12, slice(6, 10)), (6, slice(4)), (2, slice(2))])
def test_a_recipe_without_data_holds_out_what_the_others_do(checkpoint, count, held_out):
    tokenizer = Tokenizer(checkpoint)
    data = calibration.from_text(LINES[:count], tokenizer, 6, 64, calibrates=False)
    assert not data.sequences and [*map(tokenizer.decode, data.check)] == LINES[held_out]
    if count >= 6:
        assert calibration.from_text(LINES[:count], tokenizer, 6, 64).check == data.check


def test_a_model_writes_held_out_text_in_short_pieces_for_any_recipe(checkpoint, monkeypatch):
    monkeypatch.setattr(own_text, "_PIECE", 24)
    usual = calibration.from_model(checkpoint, 0, 12, 22, 16, 1, silently)
    assert len({*map(tuple, usual.sequences + usual.check)}) == 16 and usual.held_out
    assert calibration.from_model(checkpoint, 0, 0, 22, 4, 1, silently) == ([], usual.check, True)
    assert calibration.from_model(checkpoint, 0, 0, 22, 4, 2, silently).check != usual.check
    texts = calibration.from_model(checkpoint, 0, 0, 64, 4, 1, silently).check
    assert [(text[0], len(text)) for text in texts] == [(0, 22), (0, 22), (0, 20)] * 4
    assert len({*map(tuple, texts)}) == 12


def test_released_progress_keeps_the_sequences_that_it_held_out(checkpoint, tmp_path):
    lines, tokenizer = [*LINES[:4], LINES[0], *LINES[4:9]], Tokenizer(checkpoint)
    (tmp_path / "a.json").write_text(json.dumps(lines))
    for skips, expected in ((True, lines[5:9]), (False, lines[4:8])):
        data = calibration.from_text(tmp_path / "a.json", tokenizer, 4, 64, skip_repeats=skips)
        assert data.check == [tokenizer.encode(line, special_tokens=True) for line in expected]
