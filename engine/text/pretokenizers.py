"""How text is cut into words before BPE, by the name that a GGUF file gives in `tokenizer.ggml.pre`.

The patterns are spelt as the models' own tokenizer.json files spell them, because the converter recognises them by it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    splits: tuple[str, ...]  # applied in turn; each match, and each stretch between matches, is a word
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make
    adds_bos: bool = False  # for files that do not say


DIGIT = r"\p{N}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"

# The converter writes the first name of a row.
_NAMES = {
    PreTokenizer((GPT2_WORDS,)): ("gpt-2", "phi-2", "olmo", "mpt", "mellum", "trillion", "granite-docling"),
    PreTokenizer((DIGIT, GPT2_WORDS)): ("smollm", "refact", "starcoder", "command-r", "exaone", "minerva-7b"),
    PreTokenizer((_LLAMA3_WORDS,)): ("dbrx", "smaug-bpe"),
    PreTokenizer((_LLAMA3_WORDS,), ignore_merges=True, adds_bos=True): ("llama-bpe", "llama3", "llama-v3", "falcon3"),
    PreTokenizer((_QWEN2_WORDS,)): ("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"),
    PreTokenizer((_TEKKEN_WORDS,), ignore_merges=True, adds_bos=True): ("tekken", "pixtral"),
}
PRE_TOKENIZERS = {name: pre_tokenizer for pre_tokenizer, names in _NAMES.items() for name in names}
