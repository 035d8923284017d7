"""Times the reading of a header with 150,000 tokens and as many merges: `python -m benchmarks.header`."""

import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
from gguf import GGUFWriter

from engine.modelfile.model import open_model
from engine.units import format_bytes

TOKENS, TENSORS = 150_000, 1000


def write_model(path: Path) -> None:
    writer = GGUFWriter(path, "llama")
    writer.add_token_list([f"Ġw{index}" for index in range(TOKENS)])
    writer.add_token_types([1] * TOKENS)
    writer.add_token_merges([f"Ġw {index}" for index in range(TOKENS)])
    for index in range(TENSORS):
        writer.add_tensor(f"blk.{index}.attn_norm.weight", np.zeros(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def report(what: str, work: Callable[[], object]) -> None:
    print(f"{what}: {statistics.median(timeit.repeat(work, number=1, repeat=7)):.3f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write_model(path)
        report(f"reading the header ({format_bytes(path.stat().st_size)})", lambda: open_model(path))
        keys = open_model(path).metadata.under("tokenizer.ggml")
        report("decoding its strings", lambda: (keys.strings("tokens"), keys.strings("merges")))


if __name__ == "__main__":
    main()
