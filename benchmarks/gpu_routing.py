"""Records a model's routing on real text, on the CPU, and replays it against expert caches of several sizes.

python -m benchmarks.gpu_routing MODEL.gguf TEXT... [--tokens 1024]
"""

import argparse
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from appliance.cli.local import plan_here
from engine.backends.cpu.backend import CpuBackend
from engine.backends.cuda.recency import Recency, Swap
from engine.backends.step import Segment
from engine.backends.tables import lone_tables
from engine.graph.graph import Graph
from engine.graph.ops import Route
from engine.planner.plan import Plan
from engine.settings import Settings
from engine.text.tokenizer import Tokenizer

SHARES = (0.1, 0.25, 0.5)

Trace = NDArray[np.intp]  # by token and layer, the chosen experts


def record(backend: CpuBackend, plan: Plan, tokens: Sequence[int]) -> Trace:
    """A token's routing is the same in a prefill as in decode, so one step of `tokens` serves."""
    segments, layers = [Segment(tokens, 0, lone_tables(plan, len(tokens)), len(tokens))], []
    for index, (op, *_) in enumerate(backend.stages):
        backend.run_stages(segments, index, index + 1)
        if isinstance(op, Route):
            layers.append(backend.operands.rows(op.out)[: len(tokens), : op.out.width // 2].astype(np.intp))
    return np.stack(layers, axis=1)


def replay(trace: Trace, experts: int, share: float) -> tuple[float, float]:
    """The hit rate, and the copies for each lookup. A copy takes a whole step, in which its slot serves nobody."""
    layers = trace.shape[1]
    total = round(share * experts * layers)
    recency = Recency([total // layers + (layer < total % layers) for layer in range(layers)], experts)
    copying: deque[list[Swap]] = deque([[]])
    copies = 0
    for chosen in trace:
        recency.observe(chosen)
        copying.append(recency.swaps(layers))
        copies += len(copying[-1])
        for swap in copying.popleft():
            recency.land(swap)
    return recency.hits / trace.size, copies / trace.size


def fixed_hit_rate(traces: Sequence[Trace], experts: int, share: float) -> float:
    """For each text, of the experts that the other texts used most."""
    counts = np.array([[np.bincount(layer.ravel(), minlength=experts) for layer in t.swapaxes(0, 1)] for t in traces])
    counts = counts.reshape(len(traces), -1)
    kept = np.argsort(counts - counts.sum(0), axis=1)[:, : round(share * counts.shape[1])]
    return float(np.take_along_axis(counts, kept, 1).sum() / counts.sum())


def table(traces: Sequence[Trace], graph: Graph) -> str:
    lines = [
        "| Room for | Whole layers | Most used experts | Recency cache | Copies per 100 lookups |",
        "|---" * 5 + "|",
    ]
    for share in SHARES:
        hits, copies = replay(np.concatenate(traces), graph.experts, share)
        fixed = fixed_hit_rate(traces, graph.experts, share)
        lines.append(f"| {share:.0%} | {share:.0%} | {fixed:.0%} | {hits:.0%} | {100 * copies:.1f} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("texts", type=Path, nargs="+", help="two or more, which stand for requests in a row")
    parser.add_argument("--tokens", type=int, default=1024, help="from the start of each text")
    arguments = parser.parse_args()
    if len(arguments.texts) < 2:
        parser.error("give two texts or more: the most used experts are chosen from the other ones")
    settings = Settings(context=arguments.tokens, chunk_size=arguments.tokens, gpus="none")
    model, graph, plan = plan_here(arguments.model, settings, outputs=arguments.tokens)
    backend, tokenizer = CpuBackend(model, graph, plan), Tokenizer(model.metadata)
    texts = (tokenizer.encode(path.read_text(), add_special=True, parse_special=False) for path in arguments.texts)
    print(table([record(backend, plan, tokens[: arguments.tokens]) for tokens in texts], graph))


if __name__ == "__main__":
    main()
