"""Byte-level BPE and end tokens, against the checkpoint's own tokenizer and llama.cpp on the same file."""

import base64
import itertools
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers, processors

from engine.errors import MoeboxError
from engine.modelfile.metadata import PackedStrings
from engine.modelfile.model import open_model
from engine.text.literals import literal_pattern
from engine.text.pretokenizers import PRE_TOKENIZERS
from engine.text.tokenizer import Tokenizer, check_tokenizer
from tests.support import llamacpp, needs
from tests.support.models import ROOT, tiny_gguf, tiny_tokenizer
from tests.support.vocabularies import (
    CASED,
    MARKED_LETTERS,
    TEXTS,
    convert_vocabulary,
    mixed_texts,
    split_by,
    uncut_bpe,
)

MARKED = "<|im_start|>user\nhi<|im_end|> <|endoftext|><think> x<|im_<|start_of_role|>a<|end_of_role|> <|end_of_text|>"
SAMPLES = [*TEXTS, CASED, MARKED_LETTERS, MARKED, *mixed_texts(1)]

# Where llama.cpp only approximates a model's pattern: docs/internals/tokenizers.md lists them.
DEPARTURES = dict.fromkeys(("tekken", "pixtral", "gpt-4o", "minimax-m2"), "[éж][A-Z]") | {
    "kimi-k2": "[a-zéжの한][A-Z]|PSe|[\u093e-\u094d]",
    "deepseek-coder": "\u00a0|\u3000",
    "deepseek-llm": r"\u00a0|\u3000|\d\d|²½",
}


def metadata_with(**changes):
    metadata = open_model(tiny_gguf("llama")).metadata
    values = dict(metadata.values) | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return replace(metadata, values={key: value for key, value in values.items() if value is not None})


@pytest.fixture(scope="module")
def tiny():
    return Tokenizer(metadata_with())


def converted(folder, tokenizer):
    tokenizer.save(str(folder / "tokenizer.json"))
    return convert_vocabulary(folder, tokenizer.get_vocab_size() + 8)


def assert_all_agree(folder, departure="(?!)"):
    ours = Tokenizer(open_model(folder / "model.gguf").metadata)
    own = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    with llamacpp.vocabulary(folder / "model.gguf") as peer:
        for text in SAMPLES:
            for add, parse in ((True, True), (False, True), (False, False)) if text == MARKED else ((False, False),):
                tokens, own.encode_special_tokens = ours.encode(text, add_special=add, parse_special=parse), not parse
                assert tokens == own.encode(text, add_special_tokens=add).ids
                comparable = re.sub(departure, " ", text)
                assert ours.encode(comparable, add_special=add, parse_special=parse) == peer.tokenize(
                    comparable, add, parse
                )
            assert b"".join(map(ours.token_bytes, tokens)) == text.encode()
        assert (ours.size, ours.end_tokens) == (peer.size, peer.end_tokens())
        assert all(ours.token_bytes(token) == peer.token_bytes(token) for token in range(ours.size))


@pytest.mark.parametrize("repo", [needs.SMOLLM, needs.GRANITE])
def test_published_tokenizers(tmp_path, repo):
    published = needs.checkpoint(repo)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(published / name, tmp_path / name)
    convert_vocabulary(tmp_path, json.loads((published / "config.json").read_text())["vocab_size"], ends=())
    assert_all_agree(tmp_path)


FIRST_NAMES = {known: name for name, known in reversed(PRE_TOKENIZERS.items())}.values()


@pytest.mark.parametrize(
    "name", [name if name in FIRST_NAMES else pytest.param(name, marks=pytest.mark.full) for name in PRE_TOKENIZERS]
)
def test_each_name_cuts_as_llamacpp_does(tmp_path, monkeypatch, name):
    known = PRE_TOKENIZERS[name]
    monkeypatch.setattr("engine.convert.vocabulary.tokenizer_json.PRE_TOKENIZERS", {name: known})
    converted(tmp_path, uncut_bpe(*known.splits, ignore_merges=known.ignore_merges))
    assert_all_agree(tmp_path, DEPARTURES.get(name, "(?!)"))


def test_the_samples_tell_every_pattern_from_every_other():
    texts = [re.sub("|".join(DEPARTURES.values()), " ", text) for text in TEXTS + mixed_texts(1)] + [
        CASED,
        "1234567",
        MARKED_LETTERS,
    ]
    patterns = {known.splits for known in PRE_TOKENIZERS.values()}
    results = {str([each.ids for each in uncut_bpe(*splits).encode_batch(texts)]) for splits in patterns}
    assert len(results) == len(patterns)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-4o", ["café", "Noir's", " HTTPServer", " a天"]),
        ("tekken", ["café", "Noir", "'s"]),
        ("kimi-k2", ["camel", "Case's", " a", "天气", "の", "123", "4"]),
        ("deepseek-llm", ["a", "\u3000", "b", "1", "2"]),
    ],
)
def test_the_words_where_llamacpp_departs(name, words):
    text = "".join(words)
    cuts = split_by(*PRE_TOKENIZERS[name].splits).pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in cuts] == words


def test_the_manual_lists_every_pre_tokenizer():
    manual = (ROOT / "docs/internals/tokenizers.md").read_text()
    assert [name for name in PRE_TOKENIZERS if f"`{name}`" not in manual] == []


def test_a_llama_3_tokenizer_is_recognised_and_adds_bos(tmp_path):
    tokenizer = uncut_bpe(*PRE_TOKENIZERS["llama-bpe"].splits, ignore_merges=True)
    opening = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), opening])
    metadata = converted(tmp_path, tokenizer)
    assert metadata.text("tokenizer.ggml.pre") == "llama-bpe"
    assert Tokenizer(metadata).encode("", add_special=True) == [1]
    assert_all_agree(tmp_path)


@pytest.mark.parametrize("name", ["deepseek-llm", "deepseek-v3"])
def test_deepseeks_patterns_are_recognised_with_raw_line_breaks(tmp_path, name):
    tokenizer = uncut_bpe(*(split.replace(r"\r\n", "\r\n") for split in PRE_TOKENIZERS[name].splits))
    tokenizer.normalizer = normalizers.Sequence([])
    assert converted(tmp_path, tokenizer).text("tokenizer.ggml.pre") == name


def test_a_split_that_keeps_only_its_matches(tmp_path):
    tokenizer = uncut_bpe()
    tokenizer.pre_tokenizer = split_by(*PRE_TOKENIZERS["dbrx"].splits, behavior="removed", invert=True)
    converted(tmp_path, tokenizer)
    assert_all_agree(tmp_path)


def test_nfc_is_carried(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.normalizer = normalizers.NFC()
    ours = Tokenizer(converted(tmp_path, tokenizer))
    assert ours.encode("cafe\u0301", add_special=False) == tokenizer.encode("caf\u00e9").ids


def test_an_unknown_split_is_not_guessed(tmp_path):
    with pytest.raises(MoeboxError, match=r"unknown pre-tokenizer .*a-z"):
        converted(tmp_path, tiny_tokenizer(split_by("[a-z]+")))


KIMI = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}


def tiktoken_lines(tokens):
    return "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))


def tiktoken_encode(word, ranks):
    """tiktoken's rule, from its description: a known word is one token; else join the lowest rank, leftmost first."""
    parts = [word] if word in ranks else [bytes([byte]) for byte in word]
    while joins := [(ranks[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in ranks]:
        at = min(joins)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return [ranks[part] for part in parts]


def test_kimis_tiktoken_model(tmp_path):
    trained = Tokenizer(converted(tmp_path, uncut_bpe(*PRE_TOKENIZERS["qwen2"].splits)))
    (tmp_path / "tokenizer.json").unlink()
    tokens = [*map(trained.token_bytes, range(3, 1500)), b"unmerged"]
    ranks, end = {token: rank for rank, token in enumerate(tokens)}, len(tokens)
    (tmp_path / "tiktoken.model").write_text(tiktoken_lines(tokens), encoding="utf-8-sig", newline="\r\n")
    added = {end: {"content": "[EOS]", "special": True}, end + 2: {"content": "<|im_end|>", "special": True}}
    ours = Tokenizer(convert_vocabulary(tmp_path, end + 8, ends=(end + 2,), auto_map=KIMI, added_tokens_decoder=added))

    cut = split_by(*PRE_TOKENIZERS["kimi-k2"].splits).pre_tokenize_str
    for text in [*TEXTS, CASED, "unmerged", *mixed_texts(2)]:
        words = (text[start:stop].encode() for _, (start, stop) in cut(text))
        assert ours.encode(text, add_special=True) == [
            token for word in words for token in tiktoken_encode(word, ranks)
        ]
    with llamacpp.vocabulary(tmp_path / "model.gguf") as peer:
        assert ours.end_tokens == peer.end_tokens() == {end, end + 2}
        assert all(ours.encode(f"{text}[EOS]", add_special=True) == peer.tokenize(f"{text}[EOS]") for text in TEXTS)


@pytest.mark.parametrize(
    ("content", "auto_map", "message"),
    [
        ("YQ== 0\n", {"AutoTokenizer": ["novel.Tokenizer"]}, "unknown class .*novel"),
        ("a b c\n", KIMI, "not a token in base64"),
        ("YQ== 0\n", KIMI, "lacks a rank or a byte"),
        (tiktoken_lines([*(bytes([byte]) for byte in range(256)), b"a" * 1025]), KIMI, "limit of 1,024"),
    ],
    ids=["class", "line", "bytes", "long"],
)
def test_a_tiktoken_model_is_refused(tmp_path, content, auto_map, message):
    (tmp_path / "tiktoken.model").write_text(content)
    with pytest.raises(MoeboxError, match=message):
        convert_vocabulary(tmp_path, 512, auto_map=auto_map)


@given(st.text())
def test_any_text_comes_back(tiny, text):
    assert b"".join(map(tiny.token_bytes, tiny.encode(text, add_special=False, parse_special=False))) == text.encode()


@given(st.lists(st.text("ab<", max_size=4)), st.text("ab<"))
def test_the_longest_special_token_is_found(literals, text):
    flat = "|".join(sorted(filter(None, literals), key=len, reverse=True)) or "(?!)"
    assert literal_pattern(literals).split(text) == re.split(f"({flat})", text)


def test_special_tokens_that_each_extend_the_last():
    assert literal_pattern(" " * length for length in range(2, 50)).findall(" " * 60) == [" " * 49, " " * 11]


@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "gpt-4o", "kimi-k2", "deepseek-llm", "deepseek-v3"])
def test_long_runs(name):
    tokenizer, text = Tokenizer(metadata_with(pre=name)), " " * 100_000 + "1" + "A" * 100_000 + " \n" * 10_000
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text, add_special=False))) == text.encode()


@pytest.mark.parametrize("run", [" ", "A"])
def test_a_run_past_the_limit_is_refused(tiny, run):
    with pytest.raises(MoeboxError, match="over 2,000,000 characters"):
        tiny.encode(f"a {run * 2_000_001}", add_special=False)


def test_half_a_surrogate_pair_is_refused(tiny):
    with pytest.raises(MoeboxError, match=r"U\+D83D"):
        tiny.encode("a\ud83d", add_special=False)


def test_end_tokens_are_found_by_name_and_print_nothing():
    tokenizer = Tokenizer(metadata_with(eos_token_id=None, eos_token_ids=None, token_type=None))
    assert tokenizer.end_tokens == {0, 2}
    assert [tokenizer.token_bytes(token) for token in (0, 1, 2)] == [b"", b"<|im_start|>", b""]


def with_marks(folder, marks, ends):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens(marks)
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer(convert_vocabulary(folder, 520, ends=list(map(tokenizer.token_to_id, ends)))), tokenizer


def test_gpt_oss_goes_on_after_the_end_of_a_message(tmp_path):
    marks = ["<|return|>", "<|call|>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"]
    ours, own = with_marks(tmp_path, marks, ends=["<|return|>"])
    assert ours.end_tokens & set(map(own.token_to_id, marks)) == set(map(own.token_to_id, marks[:2]))
    reply = "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
    assert b"".join(map(ours.token_bytes, own.encode(f"{reply}<|return|>").ids)) == reply.encode()
    assert_all_agree(tmp_path)


def test_elsewhere_the_end_of_a_message_ends_the_reply(tmp_path):
    ours, own = with_marks(tmp_path, ["<|end|>", "<|user|>"], ends=["<|im_end|>"])
    assert ours.end_tokens == {0, 2, own.token_to_id("<|end|>")}
    assert_all_agree(tmp_path)


@pytest.mark.parametrize("recorded", [["<|endoftext|>"], ["<|endoftext|>", "<|user|>", "<|observation|>"]])
def test_glm_ends_by_opening_a_turn(tmp_path, recorded):
    ours, own = with_marks(tmp_path, ["[gMASK]", "<|user|>", "<|assistant|>", "<|observation|>"], recorded)
    assert ours.end_tokens == {0, 2, own.token_to_id("<|user|>"), own.token_to_id("<|observation|>")}
    if len(recorded) == 3:
        assert_all_agree(tmp_path)


def test_a_plain_token_that_looks_like_an_end_stays_text(tmp_path):
    tokenizer = tiny_tokenizer(split_by(), ["</s>"])
    tokenizer.pre_tokenizer = split_by(*PRE_TOKENIZERS["qwen2"].splits)
    ours = Tokenizer(converted(tmp_path, tokenizer))
    assert tokenizer.token_to_id("</s>") not in {None, *ours.end_tokens}
    assert ours.encode("<s>old</s>", add_special=False) == tokenizer.encode("<s>old</s>").ids


def test_a_file_that_does_not_say_adds_bos_as_its_pre_tokenizer_does():
    assert Tokenizer(metadata_with(pre="llama-bpe", add_bos_token=None)).adds_bos
    assert not Tokenizer(metadata_with(pre="llama-bpe", add_bos_token=None, bos_token_id=2**32 - 1)).adds_bos
    assert not Tokenizer(metadata_with(pre="qwen2", add_bos_token=None)).adds_bos


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "t5"}, "tokenizer 't5'"),
        ({"model": "llama"}, "scores is missing"),
        ({"model": "llama", "scores": np.ones(3, np.float32)}, "scores does not have a number"),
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
