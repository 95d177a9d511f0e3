"""The ways in which llama.cpp can prepare text for merging, by the steps of tokenizer.json.

A GGUF file cannot describe these steps. It can only name a way that llama.cpp has built in.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

Json = Mapping[str, Any]


class PreTokenizer(NamedTuple):
    """One for a vocabulary of bytes.

    Attributes:
      name: llama.cpp's.
      patterns: the regular expressions that split the text, one after another.
      ignore_merges: whether a word that is in the vocabulary is taken whole.
      differs: the text on which llama.cpp only approximates the patterns.
    """

    name: str
    patterns: tuple[str, ...]
    ignore_merges: bool = False
    differs: str | None = None


class Spaces(NamedTuple):
    """What a SentencePiece vocabulary does beside writing each space as `SPACE`.

    Attributes:
      prefix: whether text starts with one more. llama.cpp then puts one after each special token.
      differs: the text on which llama.cpp does otherwise.
    """

    prefix: bool
    differs: str | None = None


SPACE = "\u2581"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CASES = "combining marks, and changes of case in letters beyond ASCII"


def _words(digits: str, letter: str = r"\p{L}", marks: str = "") -> tuple[str]:
    signs = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return (f"{_SUFFIX}|{_LEAD}{letter}+|{digits}|{signs}|{_BLANKS}",)


def _cased_words(digits: str, suffix: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}",)


_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
)
_HAN_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
PRE_TOKENIZERS = (
    PreTokenizer("gpt-2", (_GPT2,)),
    PreTokenizer("smollm", (_DIGIT, _GPT2)),
    PreTokenizer("llama-bpe", _words(_DIGITS), ignore_merges=True),
    PreTokenizer("dbrx", _words(_DIGITS)),
    PreTokenizer("qwen2", _words(_DIGIT)),
    PreTokenizer("qwen35", _words(_DIGIT, r"[\p{L}\p{M}]", r"\p{M}")),
    PreTokenizer("tekken", _cased_words(_DIGIT), ignore_merges=True, differs=_CASES),
    PreTokenizer("gpt-4o", _cased_words(_DIGITS, f"{_SUFFIX}?"), differs=_CASES),
    PreTokenizer("deepseek-v3", _DEEPSEEK_V3, differs="a tilde beside other signs"),
    PreTokenizer(
        "deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, _DIGIT)
    ),
)

BYTES, NFC = "ByteLevel", "NFC"
_ESCAPE = f"Replace ' ' with '{SPACE}'"
_LEADING = "text that starts with a space"
SPACES = {
    (_ESCAPE,): Spaces(False),
    (_ESCAPE, "Split at ' '"): Spaces(False),  # No space is left to split at.
    ("Metaspace never",): Spaces(False),
    (f"Prepend '{SPACE}'", _ESCAPE): Spaces(True),
    (_ESCAPE, rf"Replace '\A{SPACE}' with '{SPACE * 2}'", "Metaspace always"): Spaces(True),
    ("Metaspace always",): Spaces(True, _LEADING),
    ("Metaspace first",): Spaces(True, f"{_LEADING} or follows a special token"),
    (_ESCAPE, "Metaspace first"): Spaces(True, f"{_LEADING} or follows a special token"),
}


def steps(tokenizer: Json) -> tuple[str, ...]:
    """Its normalizers and pre-tokenizers. One that isolates a pattern is just that pattern."""
    return (*_steps(tokenizer["normalizer"]), *_steps(tokenizer["pre_tokenizer"]))


def _steps(step: Json | None) -> Iterator[str]:
    match step:
        case None:
            pass
        case {"normalizers": parts} | {"pretokenizers": parts}:
            for part in parts:
                yield from _steps(part)
        case {"type": "ByteLevel"}:
            yield from ["Prepend ' '"] * step["add_prefix_space"] + [_GPT2] * step["use_regex"]
            yield BYTES
        case {"type": "Digits", "individual_digits": True}:
            yield _DIGIT
        case {"type": "Split", "pattern": {"String": text}}:
            yield f"Split at '{text}'"
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": how, "invert": invert}:
            # A pattern that ends in blanks is one of those that match every character.
            keeps_all = (how, invert) == ("Removed", True) and pattern.endswith(_BLANKS)
            pattern = pattern.replace("\r", r"\r").replace("\n", r"\n")
            yield pattern if how == "Isolated" or keeps_all else f"{how} {pattern}"
        case {"type": "Replace", "pattern": {"String": old} | {"Regex": old}, "content": new}:
            yield f"Replace '{old}' with '{new}'"
        case {"type": "Prepend", "prepend": text}:
            yield f"Prepend '{text}'"
        case {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": when, "split": split}:
            yield f"Metaspace {when}" + " with splitting" * split
        case _:
            yield step["type"]


def pre_tokenizer(found: tuple[str, ...], ignore_merges: bool) -> PreTokenizer | None:
    """The one with these steps but for `NFC` and, if there is a choice, this `ignore_merges`."""
    wanted = found[1:] if found[:1] == (NFC,) else found
    fitting = [each for each in PRE_TOKENIZERS if (*each.patterns, BYTES) == wanted]
    return min(fitting, key=lambda each: each.ignore_merges != ignore_merges, default=None)
