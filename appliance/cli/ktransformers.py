"""KTransformers' flags, rewritten into Moebox's before a command sees them. So `--help` lists each setting once."""

import difflib
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from engine.errors import MoeboxError

COMMANDS = ("serve", "chat")
MODEL = "--gguf_path"
SAME_NAME = ("--chunk_size", "--max_new_tokens", "--prompt_file", "--top_p", "--top_k", "--host", "--port")
RENAMED = {flag: flag.replace("_", "-") for flag in SAME_NAME} | {
    "--model_name": "--name",
    "--optimize_config_path": "--rules",
    "--optimize_rule_path": "--rules",  # its earlier name
    "--cpu_infer": "--threads",
    "--cache_lens": "--cache-tokens",
    "--max_batch_size": "--max-batch",
}
# What each becomes when true, and when false.
SWITCHES = {
    "--force_think": ("--reasoning=on", "--reasoning=auto"),
    "--use_cuda_graph": ("--cuda-graph", "--no-cuda-graph"),
}
NEEDLESS = {
    "--model_path": "the GGUF file holds the configuration and the tokenizer",
    "--backend_type": "there is one engine, and it batches requests",
}
# The flags that only one of the commands has.
OWNERS = {"--name": "serve", "--host": "serve", "--port": "serve", "--prompt-file": "chat"}


def translate(command: str, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Moebox's arguments, and a line for each flag that does nothing."""
    rest, ours, notes = list(arguments), [], []
    while rest and rest[0] != "--":
        argument = rest.pop(0)
        typed, equals, value = argument.partition("=")
        flag = typed[:2] + typed[2:].replace("-", "_")  # KTransformers' chat takes either spelling
        if (negated := flag.replace("--no_", "--", 1)) in SWITCHES:
            if not equals:
                value = rest.pop(0) if rest and _is_value(rest[0], arguments) else "true"
            if (on := _boolean(value)) is None:
                raise MoeboxError(f"{typed} cannot be {value!r:.80}", "write true or false")
            ours.append(SWITCHES[negated][0 if on == (flag == negated) else 1])
        elif flag == MODEL or flag in RENAMED or flag in NEEDLESS:
            if not equals and rest and not rest[0].startswith("--"):
                value = rest.pop(0)
            if not value:
                raise MoeboxError(f"{typed} has no value", "write one after it")
            if flag == MODEL:
                ours.append(_path(value))
            elif flag in NEEDLESS:
                notes.append(f"{typed} is not needed: {NEEDLESS[flag]}")
            elif (owner := OWNERS.get(RENAMED[flag], command)) != command:
                notes.append(f"{typed} does nothing here: it is for `moebox {owner}`")
            else:
                ours.append(f"{RENAMED[flag]}={value}")
        else:
            _refuse_misspelt(typed)
            ours.append(argument)
    return ours + rest, notes


def _refuse_misspelt(typed: str) -> None:
    """No flag of Moebox's own has an underscore, and the parser could suggest only those."""
    close = difflib.get_close_matches(typed, [MODEL, *RENAMED, *SWITCHES, *NEEDLESS], n=1, cutoff=0.8)
    if close and typed.startswith("--") and "_" in typed:
        raise MoeboxError(f"there is no flag {typed!r}", f"did you mean {close[0]}?")


def _is_value(word: str, arguments: Sequence[str]) -> bool:
    """The word after a switch may be the model instead, unless a flag gives that."""
    return _boolean(word) is not None or (MODEL in arguments and not word.startswith("-"))


def _boolean(word: str) -> bool | None:
    try:
        return TypeAdapter(bool).validate_python(word)
    except ValidationError:
        return None


def _path(value: str) -> str:
    """Written so that it cannot be taken for a name in the library."""
    return value if Path(value).is_absolute() or value.startswith(".") else f"./{value}"
