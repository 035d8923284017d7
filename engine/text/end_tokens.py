"""Which tokens end a reply. Published files record few of them, so most are known by name, as llama.cpp knows them."""

from collections.abc import Mapping

from engine.modelfile.metadata import Metadata

END_NAMES = frozenset(
    {
        "</s>",
        "<EOT>",
        "_<EOT>",
        "<end_of_turn>",
        "<end_of_utterance>",
        "<eos>",
        "<|end_of_text|>",
        "<|endoftext|>",
        "<|end|>",
        "<|eom_id|>",
        "<|eot_id|>",
        "<|eot|>",
        "<|im_end|>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
        "[EOS]",
        "[EOT]",
    }
)

# A key under `tokenizer.ggml`, and the names that stand in where a file lacks it.
_END_KEYS = {
    "eos_token_id": (),
    "eot_token_id": (),
    "eom_token_id": (),
    "fim_pad_token_id": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep_token_id": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep_token_id": ("<|file_sep|>",),
}


def named_end_tokens(keys: Metadata, ids: Mapping[str, int]) -> set[int]:
    """The end tokens known by their text. They are control tokens, whatever type the file gives them."""
    stand_ins = (name for key, names in _END_KEYS.items() if key not in keys for name in names)
    return {ids[name] for name in (*END_NAMES, *stand_ins) if name in ids}


def recorded_end_tokens(keys: Metadata) -> set[int]:
    listed = keys.array("eos_token_ids").tolist() if "eos_token_ids" in keys else []
    return {keys.integer(key, most=2**32 - 1) for key in _END_KEYS if key in keys}.union(listed)
