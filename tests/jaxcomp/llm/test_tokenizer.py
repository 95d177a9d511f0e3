"""Tokens, against `AutoTokenizer` on every way that a folder can describe its tokenizer."""

import io
import json
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
import transformers
from packaging.version import Version
from tokenizers import normalizers, pre_tokenizers, processors

import jaxcomp
from jaxcomp.llm.data import texts
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io.reader import Checkpoint
from tests import tiny_llm

PROBES = ["the quick fox", " the  fox's 2024\n\nbrown", "fox</s>the<new> fox <x>", "cafe\u0301"]
CHAT = [
    {"role": "user", "content": "the"},
    {"role": "assistant", "content": "", "reasoning": "fox"},
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.reasoning_content }}{{ m.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}quick{% endif %}"
)
TOOL_USE = "{{ tools | tojson }}" + TEMPLATE
SPECIALS = ["<unk>", "<s>", "</s>"]
CORPUS = [*PROBES[:2] * 9, *tiny_llm.TEXT.split("\n")]
LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
NAMED = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": TOOL_USE}]

# Each is a vocabulary's files, tokenizer_config.json, and other files.
FOLDERS = [
    ("pieces", {}, {}),
    ("pieces", LLAMA | {"legacy": False}, {}),
    ("pieces", LLAMA | {"legacy": True}, {}),
    ("pieces", LLAMA | {"add_prefix_space": False, "add_eos_token": True}, {}),
    ("pieces", LLAMA | {"auto_map": {"AutoTokenizer": ["code.Tokenizer", None]}}, {}),
    ("pieces", {"added_tokens_decoder": {"400": {"content": "<new>", "rstrip": True}}}, {}),
    ("pieces", {"extra_special_tokens": ["<x>"]}, {"added_tokens.json": '{"<new>": 400}'}),
    ("pieces", {}, {"special_tokens_map.json": '{"eos_token": {"content": "<new>"}}'}),
    ("pieces", {"chat_template": NAMED}, {}),
    (
        "pieces",
        {"chat_template": "unused"},
        {"chat_template.jinja": TEMPLATE, "additional_chat_templates/tool_use.jinja": TOOL_USE},
    ),
    ("bytes", {}, {"chat_template.json": '{"chat_template": "unused"}'}),
    ("bytes", {"tokenizer_class": "PreTrainedTokenizerFast"}, {}),
    ("bytes", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, {}),
    ("bytes", {"tokenizer_class": "Qwen2TokenizerFast"}, {}),
    ("bytes", {"tokenizer_class": "UnheardOfTokenizer"}, {}),
    ("bytes", LLAMA, {}),
    ("merges", {"tokenizer_class": "Qwen2Tokenizer"}, {}),
    ("sentencepiece", LLAMA | {"add_bos_token": True}, {}),
]


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    def trained(alphabet, **parts):
        codec = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
        for name, part in parts.items():
            setattr(codec, name, part)
        settings = {"special_tokens": SPECIALS, "initial_alphabet": alphabet}
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False, **settings)
        codec.train_from_iterator(CORPUS, trainer)
        codec.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
        codec.enable_truncation(3)
        codec.enable_padding(length=50, pad_token="<unk>")
        return codec

    spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    pieces = trained([*map(chr, range(33, 127))], normalizer=spaces)
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    of_bytes = trained(byte_level.alphabet(), pre_tokenizer=byte_level)
    of_bytes.model.save(str(folder := tmp_path_factory.mktemp("merges")))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=(proto := io.BytesIO()),
        **{"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "minloglevel": 2},
    )
    return {
        "pieces": {"tokenizer.json": pieces.to_str().encode()},
        "bytes": {"tokenizer.json": of_bytes.to_str().encode()},
        "merges": {path.name: path.read_bytes() for path in folder.iterdir()},
        "sentencepiece": {"tokenizer.model": proto.getvalue()},
    }


@pytest.fixture
def write(vocabularies, tmp_path):
    def write(vocabulary, settings, others, family="llama"):
        config = {"model_type": family, "architectures": None, "vocab_size": 500}
        usual = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
        files = {"config.json": tiny_llm.CONFIG | config, "tokenizer_config.json": usual | settings}
        files = {name: json.dumps(content) for name, content in files.items()} | others
        files = {name: text.encode() for name, text in files.items()}
        for name, content in (vocabularies.get(vocabulary, {}) | files).items():
            (tmp_path / family / name).parent.mkdir(exist_ok=True, parents=True)
            (tmp_path / family / name).write_bytes(content)
        return tmp_path / family

    return write


@pytest.mark.parametrize("files", FOLDERS, ids=range(len(FOLDERS)))
def test_tokens_are_those_of_transformers(write, files):
    for family in ("llama", "mistral", "qwen2", "qwen3"):
        if (family, files[0]) == ("mistral", "merges"):  # AutoTokenizer cannot read it.
            continue
        folder = write(*files, family)
        ours = Tokenizer(Checkpoint(folder))
        theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        for text in PROBES:
            assert ours.encode(text) == theirs.encode(text, add_special_tokens=False), family
            assert ours.encode(text, special_tokens=True) == theirs.encode(text), family
        chats = [{"messages": CHAT}, {"messages": CHAT, "tools": [{"name": "brown"}]}]
        (folder / "a.json").write_text(json.dumps(chats))
        assert texts.read(folder / "a.json", ours, 2, 999) == [
            theirs.apply_chat_template(CHAT, chat.get("tools"))["input_ids"] for chat in chats
        ]
        expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        assert ours.encode_chat(CHAT, prompt=True) == expected


def test_start_and_end_tokens_are_not_doubled(write):
    settings = LLAMA | {"add_bos_token": True, "add_eos_token": True}
    tokenizer = Tokenizer(Checkpoint(folder := write("sentencepiece", settings, {})))
    for text in ("the fox", "<s>the fox", "<s>the fox</s>"):
        ids = tokenizer.encode(text, special_tokens=True)
        assert (ids[0], ids[-1], ids.count(1), ids.count(2)) == (1, 2, 1, 1)
    with pytest.raises(ValueError, match=r"begins with the start token <s>\. Pass raw=True"):
        jaxcomp.llm.generate(folder, "<s>user the")


@pytest.mark.parametrize(
    "file",
    [{"chat_template.jinja": "\ufefffox"}, {"chat_template.json": '{"chat_template": "fox"}'}],
)
def test_templates_from_an_editor_or_a_processor(write, file):
    tokenizer = Tokenizer(Checkpoint(write("bytes", {"chat_template": None}, file)))
    assert tokenizer.encode_chat(CHAT) == tokenizer.encode("fox")


def test_a_template_runs_in_a_sandbox(write):
    folder = write("bytes", {"chat_template": "{{ messages.__class__.__mro__ }}"}, {})
    with pytest.raises(ValueError, match="unsafe"):
        Tokenizer(Checkpoint(folder)).encode_chat(CHAT)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_missing_or_damaged_vocabulary_is_named(write, family):
    with pytest.raises(FileNotFoundError, match=r"has no tokenizer\.json"):
        Tokenizer(Checkpoint(write(None, {}, {}, family)))
    with pytest.raises(ValueError, match=r"tokenizer\.json cannot be read"):
        Tokenizer(Checkpoint(write(None, {}, {"tokenizer.json": "{"}, family)))


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="imports PyTorch")
def test_tokenizing_is_silent_and_imports_no_pytorch(write):
    code = (
        "import sys, jaxcomp.llm; assert 'transformers' not in sys.modules; "
        "jaxcomp.llm.tokenize(sys.argv[1], 'fox'); assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", code, write("pieces", LLAMA | {"model_max_length": 0}, {})]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "transformers" not in done.stderr, done.stderr
