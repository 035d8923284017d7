"""A checkpoint's tokenizer, special tokens and chat template, as GGUF keys."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import tokenizers
from gguf import GGUFWriter, Keys, TokenType
from pydantic import BeforeValidator, Field

from engine.convert.checkpoint import USE_GGUF
from engine.convert.documents import Document, damaged, read_optional, read_text
from engine.convert.families.decoder import Decoder, TokenIds
from engine.errors import MoeboxError
from engine.text.end_tokens import END_NAMES
from engine.text.pretokenizers import DIGIT, GPT2_WORDS, PRE_TOKENIZERS

Json = dict[str, Any]
TokenText = Annotated[str | None, BeforeValidator(lambda it: it.get("content") if isinstance(it, dict) else it)]


class _SpecialTokens(Document):
    bos_token: TokenText = None
    eos_token: TokenText = None
    unk_token: TokenText = None
    pad_token: TokenText = None


class _AddedToken(Document):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _NamedTemplate(Document):
    name: str
    template: str


class _TokenizerConfig(_SpecialTokens):
    add_bos_token: bool = False
    added_tokens_decoder: dict[int, _AddedToken] = Field(default_factory=dict)
    chat_template: str | list[_NamedTemplate] = ""


class _GenerationConfig(Document):
    eos_token_id: TokenIds = ()


def add_vocabulary(header: GGUFWriter, folder: Path, model: Decoder) -> list[str]:
    """Returns notes on what the file will lack."""
    tokenizer = _read_tokenizer(folder / "tokenizer.json")
    config = read_optional(_TokenizerConfig, folder / "tokenizer_config.json")
    header.add_tokenizer_model("gpt2")
    header.add_tokenizer_pre(_pre_tokenizer_name(tokenizer))
    if _composes_text(tokenizer):
        header.add_bool("tokenizer.ggml.normalizer.nfc", True)

    added = config.added_tokens_decoder | {token["id"]: _AddedToken(**token) for token in tokenizer["added_tokens"]}
    ids = _add_tokens(header, tokenizer["model"], added, model.vocab_size)
    _add_special_tokens(header, folder, model, config, _opening_token(tokenizer), ids)

    notes = []
    if stripping := [token.content for token in added.values() if token.lstrip or token.rstrip]:
        notes.append(f"tokens such as {stripping[0]} absorb the spaces beside them, which GGUF cannot record")
    template = read_text(path) if (path := folder / "chat_template.jinja").is_file() else config.chat_template
    header.add_chat_template(template if isinstance(template, str) else [each.model_dump() for each in template])
    if Keys.Tokenizer.CHAT_TEMPLATE not in header.kv_data[0]:
        notes.append("the checkpoint has no chat template: completions will work, and chat needs --chat-template")
    return notes


def _read_tokenizer(path: Path) -> Json:
    """Passing through the library checks the file, fills in its defaults and brings older layouts up to date."""
    text = read_text(path)
    try:
        tokenizer: Json = json.loads(tokenizers.Tokenizer.from_str(text).to_str())
    except Exception as error:  # the library raises nothing narrower
        raise damaged(path, error) from error
    return tokenizer


def _unsupported(what: str) -> MoeboxError:
    return MoeboxError(f"tokenizer.json has {what}, which Moebox does not support", f"{USE_GGUF}, or another model")


def _steps(stage: Json | None, members: str) -> Iterator[Json]:
    if stage and stage["type"] == "Sequence":
        for member in stage[members]:
            yield from _steps(member, members)
    elif stage:
        yield stage


def _pre_tokenizer_name(tokenizer: Json) -> str:
    bpe, steps = tokenizer["model"], list(_steps(tokenizer["pre_tokenizer"], "pretokenizers"))
    if bpe["type"] != "BPE":
        raise _unsupported(f"a {bpe['type']} model")
    if not steps or steps[-1]["type"] != "ByteLevel" or bpe["continuing_subword_prefix"] or bpe["end_of_word_suffix"]:
        raise _unsupported("a BPE model that is not byte-level (such as SentencePiece's)")
    splits = [split for step in steps if (split := _split(step, len(steps))) is not None]
    for name, known in PRE_TOKENIZERS.items():
        if (list(known.splits), known.ignore_merges) == (splits, bpe["ignore_merges"]):
            return name
    raise _unsupported(f"an unknown pre-tokenizer (splits {json.dumps(splits)}, ignore_merges {bpe['ignore_merges']})")


def _split(step: Json, steps: int) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return GPT2_WORDS if step["use_regex"] else None
        case {"type": "Digits", "individual_digits": True}:
            return DIGIT
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        # Keeping only the matches is the same where one pattern does all the cutting: the known ones leave no gaps.
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True} if (
            steps == 2 and pattern != DIGIT
        ):
            return pattern
    raise _unsupported(f"the pre-tokenizer step {json.dumps(step)}")


def _composes_text(tokenizer: Json) -> bool:
    kinds = {step["type"] for step in _steps(tokenizer["normalizer"], "normalizers")}
    if unknown := kinds - {"NFC"}:
        raise _unsupported(f"a {min(unknown)} normalizer")
    return bool(kinds)


def _opening_token(tokenizer: Json) -> int | None:
    """The token that the post-processor puts before every text."""
    for step in _steps(tokenizer["post_processor"], "processors"):
        match step:
            case {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": name}}, *_]}:
                match step["special_tokens"].get(name):
                    case {"ids": [int(token)]}:
                        return token
    return None


def _add_tokens(header: GGUFWriter, bpe: Json, added: dict[int, _AddedToken], size: int) -> dict[str, int]:
    entries = {token: (text, TokenType.NORMAL) for text, token in bpe["vocab"].items()}
    for token, entry in added.items():
        entries[token] = (entry.content, TokenType.CONTROL if entry.special else TokenType.USER_DEFINED)
    if not bpe["merges"]:
        raise _unsupported("a BPE model with no merges")
    if max(entries) >= size:
        raise MoeboxError(
            f"the tokenizer has token {max(entries):,}, and the model has only {size:,}",
            "use the tokenizer that belongs to these weights",
        )
    # Embeddings are often padded past the tokenizer's last token.
    texts, types = zip(*(entries.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(size)), strict=True)
    ids = {text: token for token, text in enumerate(texts)}
    if len(ids) != size:
        twice = next(text for token, text in enumerate(texts) if ids[text] != token)
        raise damaged("the tokenizer", f"the token {twice!r} has two ids")
    header.add_token_list(texts)
    header.add_token_types(types)
    header.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    return ids


def _add_special_tokens(
    header: GGUFWriter, folder: Path, model: Decoder, config: _TokenizerConfig, opening: int | None, ids: dict[str, int]
) -> None:
    older = read_optional(_SpecialTokens, folder / "special_tokens_map.json")
    generation = read_optional(_GenerationConfig, folder / "generation_config.json")

    def known(*candidates: int | None) -> list[int]:
        return list(dict.fromkeys(token for token in candidates if token is not None and 0 <= token < len(ids)))

    def named(role: str) -> int | None:
        return ids.get(getattr(config, role) or getattr(older, role))

    # The tokenizer's own choice comes first, since it is what a template prints as bos_token or eos_token.
    starts = known(opening, named("bos_token"), model.bos_token_id)
    ends = known(named("eos_token"), *model.eos_token_id, *generation.eos_token_id)
    if not ends:
        raise MoeboxError("the checkpoint names no end token", "set eos_token_id in its config.json")
    header.add_add_bos_token(bool(starts) and (opening is not None or config.add_bos_token))
    header.add_array("tokenizer.ggml.eos_token_ids", ends)
    # llama.cpp reads no list. Besides the names that it knows, it has two keys for further end tokens.
    unnamed = [token for token in ends[1:] if token not in map(ids.get, END_NAMES)]
    for add, tokens in (
        (header.add_bos_token_id, starts),
        (header.add_eos_token_id, ends),
        (header.add_eot_token_id, unnamed),
        (header.add_eom_token_id, unnamed[1:]),
        (header.add_unk_token_id, known(named("unk_token"))),
        (header.add_pad_token_id, known(named("pad_token"))),
    ):
        if tokens:
            add(tokens[0])
