"""Makes the Plan: a pure function of the Graph, the Machine with its profile, and the Settings."""

from engine.errors import MoeboxError
from engine.graph.graph import Graph
from engine.graph.ops import Experts
from engine.planner.buffers import lay_out_buffers
from engine.planner.machine import Machine, Profile
from engine.planner.plan import HOST, Allocation, Plan, Purpose, Refusal, cache_bytes
from engine.planner.scratch import shared_scratch_bytes, thread_scratch_bytes
from engine.planner.threads import choose_threads
from engine.settings import Isa, Settings
from engine.units import MIB, format_bytes, round_up

PAGE_TOKENS = 32
DEFAULT_CONTEXT = 32768
LEAST_CONTEXT = 2048  # the planner does not shorten the context below this by itself
DEFAULT_BATCH = 4
DEFAULT_CHUNK = 512
# The interpreter with its libraries and the template's process; and the tokenizer, for each token that it knows.
RUNTIME_BYTES, TOKEN_BYTES = 120 * MIB, 1024


def plan_model(graph: Graph, machine: Machine, profile: Profile, settings: Settings, *, outputs: int = 0) -> Plan:
    """`outputs` asks for more rows of logits in a step than one for each request."""
    isa = _choose_isa(profile, settings)
    threads = choose_threads(machine, settings.threads)
    max_batch = settings.max_batch or min(DEFAULT_BATCH, settings.chunk_size or DEFAULT_BATCH)
    chunk_size = settings.chunk_size or DEFAULT_CHUNK
    if chunk_size < max_batch:
        raise MoeboxError(
            f"a step of {chunk_size} tokens cannot hold a token for each of {max_batch} requests",
            f"raise --chunk-size to {max_batch}, or lower --max-batch",
        )
    max_outputs = min(chunk_size, max(max_batch, outputs))
    cache_type = settings.cache_type or "f16"

    sizes = _fixed_sizes(graph, chunk_size, max_outputs, sum(node.threads for node in threads.nodes))
    available = _available_bytes(machine)
    token_bytes = sum(cache_bytes(cache, cache_type) for cache in graph.caches)
    room_tokens = (available - sum(sizes.values())) // (token_bytes * PAGE_TOKENS) * PAGE_TOKENS
    context, context_reason = _choose_context(graph, settings, room_tokens)
    cache_tokens = round_up(settings.cache_tokens or context, PAGE_TOKENS)
    sizes["cache"] = cache_tokens * token_bytes

    reasons = [
        *profile.reasons,
        f"Kernels: {isa}, {'as set' if settings.isa else 'the fastest that this CPU runs'}.",
        threads.reason,
        f"Context: {context:,} tokens, {context_reason}.",
        f"Cache: {cache_tokens:,} tokens of {format_bytes(token_bytes)}, shared by up to {max_batch} requests.",
        "Weights: on the CPU, mapped from the file, so a restart reads nothing again.",
        *graph.notes,
    ]
    warnings = list(threads.warnings)
    if context > graph.context_length:
        warnings.append(f"--context {context} is past the {graph.context_length:,} tokens that the model was made for")
    return Plan(
        profile=profile.name,
        isa=isa,
        nodes=threads.nodes,
        context=context,
        cache_tokens=cache_tokens,
        cache_type=cache_type,
        page_tokens=PAGE_TOKENS,
        cache_pages=(cache_tokens // PAGE_TOKENS,) * graph.cache_groups,
        max_batch=max_batch,
        chunk_size=chunk_size,
        max_outputs=max_outputs,
        op_devices=(HOST,) * len(graph.ops),
        allocations=tuple(Allocation(device=HOST, purpose=name, bytes=size) for name, size in sizes.items() if size),
        reasons=tuple(reasons),
        warnings=tuple(warnings),
        refusal=_refuse(sum(sizes.values()), available, room_tokens, settings),
    )


def _choose_isa(profile: Profile, settings: Settings) -> Isa:
    if settings.isa and settings.isa not in profile.isas:
        raise MoeboxError(f"this CPU cannot run the {settings.isa} kernels", f"use --isa {profile.isas[0]}")
    return settings.isa or profile.isas[0]


def _fixed_sizes(graph: Graph, chunk_size: int, max_outputs: int, threads: int) -> dict[Purpose, int]:
    """Everything but the cache."""
    experts = sum(w.nbytes for op in graph.ops if isinstance(op, Experts) for w in op.weights)
    return {
        "weights": sum(tensor.nbytes for tensor in graph.tensors) - experts,
        "experts": experts,
        "buffers": lay_out_buffers(graph, chunk_size, max_outputs).nbytes,
        "scratch": shared_scratch_bytes(graph, chunk_size, max_outputs, threads)
        + threads * thread_scratch_bytes(graph),
        "runtime": RUNTIME_BYTES + TOKEN_BYTES * graph.vocab_size,
    }


def _available_bytes(machine: Machine) -> int:
    available = sum(node.available_mib for node in machine.nodes)
    limit = machine.limits.memory_mib
    return MIB * (available if limit is None else min(available, limit))


def _choose_context(graph: Graph, settings: Settings, room_tokens: int) -> tuple[int, str]:
    if settings.context:
        if settings.cache_tokens and settings.cache_tokens < settings.context:
            raise MoeboxError(
                f"a cache of {settings.cache_tokens:,} tokens cannot hold one request of {settings.context:,}",
                f"raise --cache-tokens to {settings.context}, or lower --context",
            )
        return settings.context, "as set"
    limits = [(graph.context_length, "all that the model was made for")]
    if settings.cache_tokens:
        limits.append((settings.cache_tokens, "all that the cache holds"))
    else:
        limits.append((DEFAULT_CONTEXT, f"the default; --context raises it, up to {graph.context_length:,}"))
        # Leave some of what is free to the rest of the machine.
        limits.append((max(LEAST_CONTEXT, room_tokens * 9 // 10 // 1024 * 1024), "as much as memory allows"))
    return min(limits, key=lambda limit: limit[0])


def _refuse(needed: int, available: int, room_tokens: int, settings: Settings) -> Refusal | None:
    if needed <= available:
        return None
    remedy = "choose a smaller quant of the model, or free some memory"
    if room_tokens > 0:
        flags = ["--cache-tokens"] if settings.cache_tokens else []
        if not flags or (settings.context or 0) > room_tokens:
            flags.append("--context")
        remedy = f"lower {' and '.join(flags)} to {room_tokens}, or {remedy}"
    return Refusal(
        cause=f"the model needs {format_bytes(needed)} of memory and {format_bytes(available)} is available",
        remedy=remedy,
    )
