"""Gemma 4's BPE, which has SentencePiece's pieces and a list of merges: `tokenizer.ggml.model` is "gemma4"."""

import tokenizers
from tokenizers import models

from engine.modelfile.metadata import Metadata
from engine.text.byte_level import read_merges
from engine.text.pieces import SPACE, piece_bytes, piece_loss, require_bytes


class MergedPieces:
    adds_bos = True
    loss = staticmethod(piece_loss)
    decode = staticmethod(piece_bytes)

    @staticmethod
    def check(keys: Metadata) -> None:
        keys.length("merges")

    def __init__(self, keys: Metadata, ids: dict[str, int], types: list[int]) -> None:
        require_bytes(keys, ids)
        self._bpe = tokenizers.Tokenizer(models.BPE(ids, read_merges(keys, ids), byte_fallback=True))

    def encode(self, stretches: list[str]) -> list[list[int]]:
        return [each.ids for each in self._bpe.encode_batch_fast([text.replace(" ", SPACE) for text in stretches])]

    def adds_space(self, *, first: bool) -> bool:
        return False
