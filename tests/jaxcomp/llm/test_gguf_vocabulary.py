"""The tokenizer in a GGUF file, as llama.cpp runs it and as it is read back."""

import functools
import io
import json
import logging
import re
import shutil

import gguf
import pytest
import sentencepiece
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from jaxcomp.llm.data import tokenizer as reading
from jaxcomp.llm.io.gguf import vocabulary
from jaxcomp.llm.io.reader import Checkpoint
from tests import llama_cpp, tiny_llm

TEXT = (
    "Hello  world, it's 2024: I'LL pay $1234567.89 for   12 camelCaseHTTPWords!\n\n\n"
    "def f(x):\r\n\tif x  >= 10:\n        return {'a/b': x[0]}/\n    \n"
    "naïve café, Привет, 你好世界。こんにちは 한국어 🦙👍🏽 "
    "<|stop|>next <think> so</think>\n<|stop|> \n last  "
)
UNSEEN = "Ünseen ✓ ऋ 987"
SIZE = 900
CHAT = [{"role": "user", "content": "Hello"}]
TEMPLATES = {"default": llama_cpp.TEMPLATE, "tool_use": "{{ tools | tojson }}"}

# These are spelled out as the models' own files have them.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",  # noqa: RUF001
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?"
    "[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
CODER = "[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}"


def splits(*patterns, behavior="isolated"):
    steps = [pre.Split(Regex(x), behavior, invert=behavior == "removed") for x in patterns]
    return pre.Sequence([*steps, pre.ByteLevel(False, use_regex=False)])


@functools.cache
def byte_merges():
    """Trained without splitting, so that merges cross wherever a wrong split would let them."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splits()
    alphabet = pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=800, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT[i : i + 4] for i in range(len(TEXT))], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def of_bytes(splitter, ignore_merges=False, words=()):
    vocab, merges = byte_merges()
    vocab = vocab | {word: len(vocab) + i for i, word in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    return tokenizer


@functools.cache
def sentencepiece_model():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.replace("<", "").splitlines() * 4),
        model_writer=(file := io.BytesIO()),
        model_type="bpe",
        vocab_size=480,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return file.getvalue()


def of_pieces(prefix=False, unlisted=None):
    model = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    vocab = {model.id_to_piece(i): i for i in range(len(model))}
    pairs = [(piece[:cut], piece[cut:]) for piece in vocab for cut in range(1, len(piece))]
    merges = [pair for pair in pairs if set(pair) <= vocab.keys() and "".join(pair) != unlisted]
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.normalizer = norm.Sequence([norm.Prepend("▁")] * prefix + [norm.Replace(" ", "▁")])
    tokenizer.add_special_tokens(["<unk>"])
    return tokenizer


def like_gemma():
    tokenizer = of_pieces()
    tokenizer.add_tokens([AddedToken(x, normalized=False) for x in ("▁▁", "\n", "\n\n")])
    return tokenizer


def write(folder, tokenizer, settings=None, stops=None, rstrip=False, **config):
    folder.mkdir(exist_ok=True)
    tokenizer.add_special_tokens(["<s>", "<|endoftext|>"])
    flags = {"rstrip": rstrip, "normalized": False}
    tokenizer.add_special_tokens([AddedToken(x, **flags) for x in ("</s>", "<|stop|>")])
    tokenizer.add_tokens([AddedToken(x, **flags) for x in ("<think>", "</think>")])
    start = [("<s>", tokenizer.token_to_id("<s>"))]
    if tokenizer.post_processor is None:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = [{"name": name, "template": text} for name, text in TEMPLATES.items()]
    usual = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": named}
    ids = {"vocab_size": SIZE, "bos_token_id": None, "eos_token_id": None}
    files = {
        "tokenizer_config": usual | {"tokenizer_class": "TokenizersBackend"} | (settings or {}),
        "config": tiny_llm.CONFIG | ids | config,
        "generation_config": {"eos_token_id": [tokenizer.token_to_id(x) for x in stops or ()]},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def convert(folder):
    """Writes a file of the vocabulary alone. Returns its path and its values."""
    metadata = vocabulary.metadata(Checkpoint(folder))
    writer = gguf.GGUFWriter(path := folder / "vocabulary.gguf", "llama")
    if "general.name" not in metadata:
        writer.add_name(folder.name)
    for key, x in metadata.items():
        writer.add_key_value(key, x.value, x.type, x.sub_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path, {key: x.value for key, x in metadata.items()}


def named(name):
    return {"settings": {"tokenizer_class": name}}


def without_start(tokenizer):
    tokenizer.post_processor = processors.ByteLevel()
    return tokenizer


# Each is llama.cpp's name for it, the tokenizer, and the arguments of `write`.
KINDS = {
    "granite": ("gpt-2", lambda: without_start(of_bytes(pre.ByteLevel(False))), {}),
    "smollm2": (
        "smollm",
        lambda: of_bytes(pre.Sequence([pre.Digits(True), pre.ByteLevel(False)])),
        {},
    ),
    "llama3": ("llama-bpe", lambda: of_bytes(splits(LLAMA3), True, ["Ġreturn"]), {}),
    "olmo": ("dbrx", lambda: of_bytes(splits(LLAMA3, behavior="removed"), False, ["Ġreturn"]), {}),
    "qwen2": (
        "qwen2",
        lambda: of_bytes(splits()),
        named("Qwen2Tokenizer") | {"model_type": "qwen2"},
    ),
    "qwen3.5": ("qwen35", lambda: of_bytes(splits()), named("Qwen3_5Tokenizer")),
    "tekken": ("tekken", lambda: of_bytes(splits(TEKKEN), True, ["Ġreturn"]), {}),
    "gpt-oss": ("gpt-4o", lambda: of_bytes(splits(O200K), True), {}),
    "deepseek": ("deepseek-v3", lambda: of_bytes(splits(*DEEPSEEK)), {}),
    "deepseek-coder": ("deepseek-coder", lambda: of_bytes(splits(*CODER)), {}),
    "llama2": ("llama", lambda: of_pieces(prefix=True), {}),
    "phi": ("llama", lambda: of_pieces(prefix=True), {"rstrip": True}),
    "gemma": ("llama", like_gemma, named("GemmaTokenizer")),
    "unlisted": ("gemma4", lambda: of_pieces(unlisted="▁▁"), {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_gives_the_tokens_of_transformers(kind, tmp_path):
    name, make, options = KINDS[kind]
    # llama.cpp treats a model of this name apart.
    path, fields = convert(
        folder := write(tmp_path / ("a" if kind == "phi" else "phi3"), make(), **options)
    )
    assert fields.get("tokenizer.ggml.pre", fields["tokenizer.ggml.model"]) == name
    assert len(fields["tokenizer.ggml.tokens"]) == SIZE
    expected = transformers.AutoTokenizer.from_pretrained(folder)(TEXT + UNSEEN).input_ids
    assert llama_cpp.tokenize(path, TEXT + UNSEEN) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_the_tokenizer_is_restored(kind, tmp_path):
    _, make, options = KINDS[kind]
    folder = write(tmp_path / "source", make(), stops=["<|stop|>"], **options)
    vocabulary.restore(convert(folder)[1], tmp_path)
    shutil.copy(folder / "config.json", tmp_path)
    old, new = map(transformers.AutoTokenizer.from_pretrained, (folder, tmp_path))
    assert json.loads(new.backend_tokenizer.to_str()) == json.loads(old.backend_tokenizer.to_str())
    assert (new.chat_template, new.special_tokens_map) == (TEMPLATES, old.special_tokens_map)
    ours = reading.Tokenizer(Checkpoint(tmp_path))
    assert ours.encode(TEXT, special_tokens=True) == old(TEXT).input_ids
    assert ours.encode_chat(CHAT) == old.apply_chat_template(CHAT, return_dict=False)
    assert ours.stops == set(old.convert_tokens_to_ids(["<|stop|>", "</s>"]))


@pytest.mark.parametrize("name", ["LlamaTokenizer", "TokenizersBackend"])
def test_a_lone_sentencepiece_model(name, tmp_path, caplog):
    caplog.set_level(logging.INFO, "jaxcomp")
    write(tmp_path, of_pieces(), {"tokenizer_class": name, "add_bos_token": True})
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    model = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    assert llama_cpp.tokenize(convert(tmp_path)[0], TEXT) == model.encode(TEXT, add_bos=True)
    assert name != "LlamaTokenizer" or "follows a special token" in caplog.text


def test_llama_cpp_stops_at_every_stop_token(tmp_path):
    stops = ["<|endoftext|>", "<|stop|>", "</think>", "<s>"]
    settings = {"eos_token": "<s>"}
    path, _ = convert(write(tmp_path, of_bytes(splits(LLAMA3)), settings, stops))
    log = llama_cpp.run("llama-tokenize", "-m", path, "-p", "a").stderr
    assert set(re.findall(r"EOG token += \d+ '(.*)'", log)) >= set(stops)


@pytest.mark.parametrize("size", [96, 512])
def test_the_tiny_tokenizer(size, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_llm.CONFIG | {"vocab_size": size}))
    llama_cpp.write_tokenizer(tmp_path, size)
    codec, text = transformers.AutoTokenizer.from_pretrained(tmp_path), "It's a bee.\n<|im_end|>"
    assert len(codec) == size
    assert llama_cpp.tokenize(convert(tmp_path)[0], text) == codec(text).input_ids


def changed(tokenizer, **parts):
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def plain():
    return of_bytes(pre.ByteLevel(False))


TWO_STARTS = processors.TemplateProcessing("<s> <s> $A", special_tokens=[("<s>", 1)])
REFUSED = {
    "steps, which are: Lowercase": (lambda: changed(plain(), normalizer=norm.Lowercase()), {}),
    r"steps, which are: \\w\+, then": (lambda: of_bytes(splits(r"\w+")), {}),
    "which are: Prepend ' '": (lambda: of_bytes(pre.ByteLevel(True)), {}),
    "WordLevel": (lambda: Tokenizer(models.WordLevel(byte_merges()[0], "a")), {}),
    "ignore_merges is True": (lambda: of_bytes(pre.ByteLevel(False), True, ["zzz", "qqq"]), {}),
    "does not merge '▁' with '▁'": (lambda: of_pieces(True, "▁▁"), {}),
    "256 bytes": (lambda: changed(of_bytes(pre.Metaspace(split=False)), decoder=None), {}),
    "vocab_size is 96": (plain, {"vocab_size": 96}),
    "no stop token": (plain, {"settings": {"eos_token": None}}),
    "room for only two": (plain, {"stops": ["<s>", "<|stop|>", "<think>"]}),
    "2 tokens before": (lambda: changed(plain(), post_processor=TWO_STARTS), {}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_llama_cpp_cannot_match_is_refused(cause, tmp_path):
    make, options = REFUSED[cause]
    with pytest.raises(ValueError, match=f"llama.cpp cannot run the tokenizer.*{cause}"):
        convert(write(tmp_path, make(), **options))


def test_differences_are_logged(tmp_path, caplog):
    caplog.set_level(logging.INFO, "jaxcomp")
    convert(write(tmp_path, changed(plain(), normalizer=norm.NFC()), rstrip=True))
    assert "not in NFC; spaces beside '</s>' and 3 more" in caplog.text


@pytest.mark.parametrize(
    ("fields", "cause"), [({}, "has no"), ({"jaxcomp.tokenizer": "a"}, "damaged")]
)
def test_a_file_without_the_record_is_refused(fields, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        vocabulary.restore(fields, tmp_path)
