"""Runs llama.cpp's programs, and makes a tiny tokenizer that they accept."""

import itertools
import json
import shutil
import string
import subprocess

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS = "<s>", "<|im_end|>"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def program(name):
    """Returns the path of one such as llama-tokenize, or skips the test."""
    return shutil.which(name) or pytest.skip(f"needs llama.cpp, whose {name} is not on PATH")


def run(name, *arguments, stdin=""):
    """Returns the finished process, with its output as text. A failure shows its log."""
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, input=stdin.encode(), capture_output=True, timeout=300)
    done.stdout, done.stderr = (x.decode(errors="replace") for x in (done.stdout, done.stderr))
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def tokenize(gguf_path, text):
    """The ids of a text, with any start token, as `tokenizer(text).input_ids` would have them."""
    done = run("llama-tokenize", "-m", gguf_path, "--stdin", "--ids", "--no-escape", stdin=text)
    return json.loads(done.stdout.splitlines()[-1])


def write_tokenizer(folder, vocab_size):
    """Writes a byte-level BPE of this size. BOS, which starts each text, is 0 and EOS is 1.

    With 96 tokens it has the letters, digits and commoner signs of ASCII, and drops other
    characters. From 262 it has every byte.
    """
    # Byte-level vocabularies spell a space and a newline as these two letters.
    common = (
        "\u0120\u010a" + string.ascii_letters + string.digits + ".,:'\"!?-()" + string.punctuation
    )
    alphabet = [*dict.fromkeys([*common, *sorted(pre_tokenizers.ByteLevel.alphabet())])]
    alphabet = alphabet[: vocab_size - 6]
    pairs = itertools.product("\u0120" + string.ascii_letters, string.ascii_letters)
    merges = list(itertools.islice(pairs, vocab_size - 2 - len(alphabet)))
    tokens = [BOS, EOS, *alphabet, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])
    tokenizer.add_special_tokens([BOS, EOS])
    tokenizer.save(str(folder / "tokenizer.json"))
    # Some families' classes would otherwise add tokens of their own.
    settings = {"bos_token": BOS, "eos_token": EOS, "unk_token": None, "pad_token": None}
    settings |= {"tokenizer_class": "TokenizersBackend", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
