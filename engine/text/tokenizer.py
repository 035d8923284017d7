"""Byte-level BPE, built from a GGUF header alone."""

import os
import re

import tokenizers
from gguf import TokenType
from tokenizers import models, normalizers, pre_tokenizers

from engine.errors import MoeboxError
from engine.modelfile.metadata import Metadata
from engine.text.end_tokens import named_end_tokens, recorded_end_tokens
from engine.text.pretokenizers import PRE_TOKENIZERS, PreTokenizer

# The library would otherwise start a thread for every core, beside the backend's pinned ones.
os.environ["TOKENIZERS_PARALLELISM"] = "false"

# Tokens spell a visible Latin-1 byte as itself, and the other bytes, in order, as the characters from U+0100 on.
_INVISIBLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTE_OF = {chr(byte): bytes([byte]) for byte in range(256)} | {
    chr(0x100 + index): bytes([byte]) for index, byte in enumerate(_INVISIBLE_BYTES)
}


def check_tokenizer(metadata: Metadata) -> None:
    """Refuses a tokenizer that cannot be built, without decoding its vocabulary."""
    keys = metadata.under("tokenizer.ggml")
    _pre_tokenizer(keys)
    keys.length("merges")
    size = keys.length("tokens")
    if "token_type" in keys and len(keys.array("token_type")) != size:
        raise keys.invalid("token_type", f"does not have one entry for each of the {size:,} tokens")


class Tokenizer:
    """May be used from several threads at once."""

    def __init__(self, metadata: Metadata) -> None:
        check_tokenizer(metadata)
        keys = metadata.under("tokenizer.ggml")
        pre_tokenizer = _pre_tokenizer(keys)
        self._texts = keys.strings("tokens")
        self.size = len(self._texts)
        self._ids = ids = {text: token for token, text in enumerate(self._texts)}

        # Some files write "none" as an id past the vocabulary.
        bos = keys.integer("bos_token_id", self.size, most=2**32 - 1)
        self.bos = bos if bos < self.size else None
        self.adds_bos = self.bos is not None and keys.flag("add_bos_token", pre_tokenizer.adds_bos)
        self._opening = (bos,) if self.adds_bos else ()
        named_ends = named_end_tokens(keys, ids)
        self.end_tokens = frozenset(token for token in named_ends | recorded_end_tokens(keys) if 0 <= token < self.size)

        self._types = keys.array("token_type").tolist() if "token_type" in keys else [TokenType.NORMAL] * self.size
        for token in named_ends:
            self._types[token] = TokenType.CONTROL
        self._user_defined = self._literals(TokenType.USER_DEFINED)
        self._special = self._literals(TokenType.USER_DEFINED, TokenType.CONTROL, TokenType.UNKNOWN)
        self._bpe = _build_bpe(keys, ids, pre_tokenizer)

    def encode(self, text: str, *, add_special: bool, parse_special: bool = True) -> list[int]:
        """Without `parse_special`, the text of a control token is plain text. User-defined tokens always match."""
        _require_unicode(text)
        literals = self._special if parse_special else self._user_defined
        parts = literals.split(text)  # plain text, a literal, plain text, and so on
        # Unlike `encode`, the batch call releases the GIL, so a long prompt does not stall the replies under way.
        first, *rest = self._bpe.encode_batch_fast(parts[::2])
        tokens = list(self._opening) if add_special else []
        tokens += first.ids
        for literal, plain in zip(parts[1::2], rest, strict=True):
            tokens += [self._ids[literal], *plain.ids]
        return tokens

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a reply, which may be part of a character. Control and padding tokens add nothing."""
        kind = self._types[token] if token < self.size else TokenType.UNUSED
        if kind == TokenType.NORMAL:
            return b"".join(_BYTE_OF.get(character) or character.encode() for character in self._texts[token])
        return self._texts[token].encode() if kind == TokenType.USER_DEFINED else b""

    def _literals(self, *kinds: TokenType) -> re.Pattern[str]:
        texts = [text for text, kind in zip(self._texts, self._types, strict=True) if kind in kinds and text]
        longest_first = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
        return re.compile(f"({longest_first or '(?!)'})")


def _pre_tokenizer(keys: Metadata) -> PreTokenizer:
    model, name = keys.text("model", "none"), keys.text("pre", "default")
    if model != "gpt2":
        raise MoeboxError(
            f"{keys.source} has the tokenizer {model!r}{' (SentencePiece)' if model == 'llama' else ''}, "
            "which Moebox does not support",
            "choose a model whose tokenizer is byte-level BPE ('gpt2')",
        )
    if name == "default":
        raise MoeboxError(
            f"{keys.source} does not name its pre-tokenizer", "use a newer GGUF file, or convert the checkpoint"
        )
    if name not in PRE_TOKENIZERS:
        raise MoeboxError(
            f"{keys.source} has the pre-tokenizer {name!r}, which Moebox does not support",
            f"choose a model with one of {', '.join(sorted(PRE_TOKENIZERS))}",
        )
    return PRE_TOKENIZERS[name]


def _build_bpe(keys: Metadata, ids: dict[str, int], pre_tokenizer: PreTokenizer) -> tokenizers.Tokenizer:
    merges = []
    for merge in keys.strings("merges"):
        left, _, right = merge.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise keys.invalid("merges", f"holds {merge!r:.80}, which does not join two tokens into a third")
        merges.append((left, right))
    bpe = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=pre_tokenizer.ignore_merges))
    if keys.flag("normalizer.nfc", False):
        bpe.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in pre_tokenizer.splits]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    return bpe


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise MoeboxError(
            f"the text holds half of a surrogate pair (U+{ord(text[error.start]):04X})", "send valid Unicode"
        ) from None
