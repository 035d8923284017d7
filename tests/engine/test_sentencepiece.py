"""SentencePiece vocabularies, against the library on the checkpoint, transformers, and llama.cpp on the same file."""

import json
from dataclasses import replace

import pytest
import tokenizers
from sentencepiece import SentencePieceProcessor
from tokenizers import models, normalizers, pre_tokenizers

from engine.errors import MoeboxError
from engine.scheduler.request import Outcome
from engine.server.generation.choice import Choice
from engine.server.generation.prompts import Prepared
from engine.server.generation.query import Query
from engine.server.generation.reply import Reply
from engine.text.dialect import Chat
from engine.text.template import ChatTemplate
from engine.text.tokenizer import Tokenizer
from tests.support import llamacpp
from tests.support.vocabularies import CASED, TEXTS, convert_vocabulary, mixed_texts, sentencepiece_model

SAMPLES = [*TEXTS, CASED, "a\0b \u2581c", "_" * 11, *mixed_texts(3)]
MARKED = ["<s>[INST] hi [/INST]</s><s> a</s>", "a<s>", "<unk> <tool>b<|im_end|>\n<tool>"]
SIZE = 720
TELECHAT = {
    "bos_piece": "<_start>",
    "eos_piece": "<_end>",
    "pad_id": 3,
    "user_defined_symbols": (*"0123456789_\n\t", "__", "___", "____", "<_user>", "<_bot>"),
}


def converted(folder, options=None, **config):
    model = sentencepiece_model(**options or {})
    (folder / "tokenizer.model").write_bytes(model)
    return convert_vocabulary(folder, SIZE, bos=1, **config), SentencePieceProcessor(model_proto=model)


def assert_llamacpp_agrees(folder, ours, texts):
    with llamacpp.vocabulary(folder / "model.gguf") as peer:
        for text in texts:
            for add, parse in (True, True), (False, False):
                assert ours.encode(text, add_special=add, parse_special=parse) == peer.tokenize(text, add, parse)
        assert ours.end_tokens == peer.end_tokens()
        assert all(ours.token_bytes(token) == peer.token_bytes(token) for token in range(SIZE))


@pytest.mark.parametrize(
    "options", [{}, {"add_dummy_prefix": False}, {"split_by_whitespace": False}, TELECHAT], ids=str
)
def test_a_tokenizer_model(tmp_path, options):
    metadata, own = converted(tmp_path, options)
    ours = Tokenizer(metadata)
    for text in SAMPLES:
        assert ours.encode(text, add_special=True) == own.encode(text, add_bos=True)
    assert_llamacpp_agrees(tmp_path, ours, SAMPLES + MARKED)


def test_added_tokens(tmp_path):
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<tool>": 710, "<|im_end|>": 711, "<s>": 1}))
    metadata, own = converted(tmp_path, added_tokens_decoder={711: {"content": "<|im_end|>", "special": True}})
    ours = Tokenizer(metadata)
    assert ours.encode("a<tool>a<|im_end|>", add_special=False) == [*own.encode("a"), 710, *own.encode("a"), 711]
    assert [ours.token_bytes(token) for token in (1, 710, 711, 712)] == [b"", b"<tool>", b"", b""]
    assert_llamacpp_agrees(tmp_path, ours, MARKED)


def test_a_telechat_conversation_is_tokenised_a_turn_at_a_time(tmp_path):
    metadata, own = converted(tmp_path, TELECHAT, add_bos_token=False, eos_token={"content": "<_end>"})
    ours, question, answer = Tokenizer(metadata), "12 a_b\n你好", "3"
    assert ours.encode(f"<_user>{question}<_bot>{answer}<_end>", add_special=True) == [
        *(20, *own.encode(question)),
        *(21, *own.encode(answer), 2),
    ]
    assert ours.end_tokens == {2}


def as_tokenizer_json(own, scheme):
    """The layout in which transformers saves a SentencePiece model: every way to make a piece, best piece first."""
    ids = {own.id_to_piece(token): token for token in range(len(own))}
    cuts = ((piece[:at], piece[at:]) for piece in ids for at in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("<unk>", "<s>", "</s>")])
    if scheme == "legacy":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return tokenizer


@pytest.mark.parametrize("scheme", ["legacy", "first", "always", "never"])
def test_a_tokenizer_json(tmp_path, scheme):
    own = as_tokenizer_json(SentencePieceProcessor(model_proto=sentencepiece_model()), scheme)
    own.save(str(tmp_path / "tokenizer.json"))
    ours = Tokenizer(convert_vocabulary(tmp_path, SIZE, bos=1))
    for text in SAMPLES + MARKED:
        assert ours.encode(text, add_special=True) == own.encode(text).ids
    assert_llamacpp_agrees(tmp_path, ours, SAMPLES + MARKED if scheme in ("legacy", "never") else TEXTS[:-1])


def test_a_tokenizer_model_that_is_not_legacy(tmp_path):
    metadata, own = converted(tmp_path, legacy=False)
    ours, theirs = Tokenizer(metadata), as_tokenizer_json(own, "first")
    assert all(ours.encode(text, add_special=False) == theirs.encode(text).ids for text in MARKED)


def test_an_old_file_has_the_usual_ids(tmp_path):
    metadata, own = converted(tmp_path)
    kept = {f"tokenizer.ggml.{key}" for key in ("model", "tokens", "scores", "token_type")}
    old = replace(metadata, values={key: metadata.values[key] for key in kept})
    assert Tokenizer(old).encode("the", add_special=True) == own.encode("the", add_bos=True)
    assert Tokenizer(old).end_tokens == {2}
    template = ChatTemplate(old, "{{ bos_token }}{{ eos_token }}")
    assert template.render([]) == "<s></s>"
    template.close()


@pytest.mark.parametrize(
    ("config", "prompt", "expected"),
    [
        ({}, Chat([]), "the  a"),
        ({}, "Of", " the  a"),
        ({}, "", "the  a"),
        ({}, "Of</s>", "the  a"),
        ({"legacy": False}, "Of</s>", " the  a"),
        ({"add_prefix_space": False}, Chat([]), " the  a"),
    ],
)
def test_a_reply_loses_its_first_space_where_it_begins_a_text(tmp_path, config, prompt, expected):
    metadata, own = converted(tmp_path, **config)
    ours = Tokenizer(metadata)
    tokens = ours.encode("[/INST]" if isinstance(prompt, Chat) else prompt, add_special=True)
    prepared = Prepared(tokens, ours.reply_prefix(tokens, chat=isinstance(prompt, Chat)))
    choice = Choice(0, reply := Reply(Query(prompt), len(tokens), lambda: False), prepared, ours)
    for token in own.encode("the  a", add_bos=True):
        choice.hear(token)
    choice.end(Outcome("stop", 0, 0, 0, 0, 0))
    assert "".join(event.piece.text for event in reply.whole()[0]) == expected


def test_long_runs(tmp_path):
    metadata, own = converted(tmp_path)
    text = " " * 100_000 + "a" * 100_000
    assert Tokenizer(metadata).encode(text, add_special=False) == own.encode(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "unigram"}, "a unigram model"),
        ({"byte_fallback": False}, "no byte fallback"),
        ({"normalization_rule_name": "nmt_nfkc"}, "the normalizer 'nmt_nfkc'"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
    ],
)
def test_what_gguf_cannot_record_is_refused(tmp_path, options, message):
    with pytest.raises(MoeboxError, match=message):
        converted(tmp_path, options)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "not a SentencePiece"), (b"YQ== 0\n", "not a SentencePiece"), (b"version https://git-lfs", "LFS pointer")],
)
def test_a_damaged_tokenizer_model(tmp_path, content, message):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(MoeboxError, match=message):
        convert_vocabulary(tmp_path, SIZE)
