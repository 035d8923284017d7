"""The tokenizer, against transformers on the checkpoint and llama.cpp on the same file."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers, processors

from engine.convert import convert
from engine.errors import MoeboxError
from engine.modelfile.metadata import PackedStrings
from engine.modelfile.model import open_model
from engine.text.pretokenizers import PRE_TOKENIZERS
from engine.text.tokenizer import Tokenizer, check_tokenizer
from tests.support import llamacpp, needs
from tests.support.models import ROOT, tiny_checkpoint, tiny_gguf, tiny_tokenizer

TEXTS = [
    "",
    "Hello, world! It's what they'll say, and WE'RE camelCase HTTPServer. I'm'd",
    "今天天气很好。我们去公园散步吧。日本語のテキスト、한국어 Привет مرحبا naïve",
    "def f(x):\n\tif x >= 10:\r\n        return {'a': [x**2]}  # done;\n\n\n// a/b</p>\n/",
    "🙂 👩‍👩‍👧 🇯🇵 ✅🚀🚀",
    "1 12 123 1234 1234567 3.14159 x86_64   42 ²½ ٣٤٥",
    " a  b   c" + " " * 37 + "d \n \n\n  \t\t\u00a0\u3000e  ",
    "<|im_start|>user\nhi<|im_end|> <|endoftext|><think> x<|im_<|start_of_role|>a<|end_of_role|> <|end_of_text|>",
]


def metadata_with(**changes):
    metadata = open_model(tiny_gguf("llama")).metadata
    values = dict(metadata.values) | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return replace(metadata, values={key: value for key, value in values.items() if value is not None})


@pytest.fixture(scope="module")
def tiny():
    return Tokenizer(metadata_with())


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("weights"), "llama", vocab_size=1024, num_hidden_layers=1)


def converted(weights, tmp_path, tokenizer):
    folder = shutil.copytree(weights, tmp_path / "checkpoint")
    tokenizer.save(str(folder / "tokenizer.json"))
    convert(folder, folder / "model.gguf", "F16")
    return folder


def assert_all_agree(folder):
    ours = Tokenizer(open_model(folder / "model.gguf").metadata)
    # AutoTokenizer may build a class of its own and drop steps of tokenizer.json, as it does SmolLM2's digits.
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    with llamacpp.vocabulary(folder / "model.gguf") as peer:
        for text in TEXTS:
            for add, parse in (True, True), (False, True), (False, False):
                tokens = ours.encode(text, add_special=add, parse_special=parse)
                assert tokens == theirs.encode(text, add_special_tokens=add, split_special_tokens=not parse)
                assert tokens == peer.tokenize(text, add, parse)
            assert b"".join(map(ours.token_bytes, tokens)) == text.encode()
        assert (ours.size, ours.end_tokens) == (peer.size, peer.end_tokens())
        assert all(ours.token_bytes(token) == peer.token_bytes(token) for token in range(ours.size))


@pytest.mark.parametrize("repo", [needs.SMOLLM, needs.GRANITE])
def test_published_tokenizers(tmp_path, repo):
    published = needs.checkpoint(repo)
    config = json.loads((published / "config.json").read_text())
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    tiny_checkpoint(tmp_path, "llama", **small, **{key: config[key] for key in ("vocab_size", "eos_token_id")})
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(published / name, tmp_path / name)
    convert(tmp_path, tmp_path / "model.gguf", "F16")
    assert_all_agree(tmp_path)


def split_by(*patterns, behavior="isolated", invert=False):
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), behavior, invert) for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def uncut_tokenizer():
    """Trained on whole lines, so that its merges cross every place where a pre-tokenizer might cut."""
    return tiny_tokenizer(split_by(), TEXTS[:-1], size=1000)


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_name_cuts_as_llamacpp_does(weights, tmp_path, monkeypatch, name):
    known, tokenizer = PRE_TOKENIZERS[name], uncut_tokenizer()
    tokenizer.pre_tokenizer = split_by(*known.splits)
    tokenizer.model.ignore_merges = known.ignore_merges
    monkeypatch.setattr("engine.convert.vocabulary.PRE_TOKENIZERS", {name: known})
    assert_all_agree(converted(weights, tmp_path, tokenizer))


def test_the_manual_lists_every_pre_tokenizer():
    manual = (ROOT / "docs/tokenizers.md").read_text()
    assert [name for name in PRE_TOKENIZERS if f"`{name}`" not in manual] == []


def test_a_llama_3_tokenizer_is_recognised_and_adds_bos(weights, tmp_path):
    tokenizer = uncut_tokenizer()
    tokenizer.pre_tokenizer = split_by(*PRE_TOKENIZERS["llama-bpe"].splits)
    tokenizer.model.ignore_merges = True
    opening = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), opening])
    folder = converted(weights, tmp_path, tokenizer)
    metadata = open_model(folder / "model.gguf").metadata
    assert metadata.text("tokenizer.ggml.pre") == "llama-bpe"
    assert Tokenizer(metadata).encode("", add_special=True) == [1]
    assert_all_agree(folder)


def test_a_split_that_keeps_only_its_matches(weights, tmp_path):
    tokenizer = uncut_tokenizer()
    tokenizer.pre_tokenizer = split_by(*PRE_TOKENIZERS["dbrx"].splits, behavior="removed", invert=True)
    assert_all_agree(converted(weights, tmp_path, tokenizer))


def test_nfc_is_carried(weights, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.normalizer = normalizers.NFC()
    ours = Tokenizer(open_model(converted(weights, tmp_path, tokenizer) / "model.gguf").metadata)
    assert ours.encode("cafe\u0301", add_special=False) == tokenizer.encode("caf\u00e9").ids


def test_an_unknown_split_is_not_guessed(weights, tmp_path):
    with pytest.raises(MoeboxError, match=r"unknown pre-tokenizer .*a-z"):
        converted(weights, tmp_path, tiny_tokenizer(split_by("[a-z]+")))


@given(st.text())
def test_any_text_comes_back(tiny, text):
    assert b"".join(map(tiny.token_bytes, tiny.encode(text, add_special=False, parse_special=False))) == text.encode()


@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "tekken"])
@pytest.mark.parametrize("run", [" ", "A", " \n"])
def test_long_runs(name, run):
    tokenizer, text = Tokenizer(metadata_with(pre=name)), run * 100_000 + "!"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text, add_special=False))) == text.encode()


def test_half_a_surrogate_pair_is_refused(tiny):
    with pytest.raises(MoeboxError, match=r"U\+D83D"):
        tiny.encode("a\ud83d", add_special=False)


def test_end_tokens_are_found_by_name_and_print_nothing():
    tokenizer = Tokenizer(metadata_with(eos_token_id=None, eos_token_ids=None, token_type=None))
    assert tokenizer.end_tokens == {0, 2}
    assert [tokenizer.token_bytes(token) for token in (0, 1, 2)] == [b"", b"<|im_start|>", b""]


def test_a_file_that_does_not_say_adds_bos_as_its_pre_tokenizer_does():
    assert Tokenizer(metadata_with(pre="llama-bpe", add_bos_token=None)).adds_bos
    assert not Tokenizer(metadata_with(pre="llama-bpe", add_bos_token=None, bos_token_id=2**32 - 1)).adds_bos
    assert not Tokenizer(metadata_with(pre="qwen2", add_bos_token=None)).adds_bos


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "llama"}, "SentencePiece"),
        ({"pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"pre": None}, "does not name its pre-tokenizer"),
        ({"merges": None}, "merges is missing"),
        ({"token_type": np.ones(3, np.int32)}, "each of the 512 tokens"),
    ],
)
def test_refused_from_the_header(changes, message):
    with pytest.raises(MoeboxError, match=message):
        check_tokenizer(metadata_with(**changes))


def test_a_merge_that_makes_no_token():
    with pytest.raises(MoeboxError, match="'q z'"):
        Tokenizer(metadata_with(merges=PackedStrings((3).to_bytes(8, "little") + b"q z", 1)))
