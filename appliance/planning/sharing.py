"""Divides the machine's memory between the models that are set to run. What runs now has no part in it."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from appliance.planning.reservations import Footprint
from engine.graph.graph import Graph
from engine.planner.plan import HOST, Plan
from engine.planner.sizing import LEAST_CONTEXT
from engine.settings import Settings
from engine.units import MIB


@dataclass(frozen=True)
class PlanInput:
    """What a plan is made for."""

    name: str | None  # in the library
    file: Path
    graph: Graph
    settings: Settings


@dataclass(frozen=True)
class FreeMemory:
    """The bytes that would be free with no worker running."""

    host: int
    gpus: Mapping[str, int]  # by UUID


Shares = tuple[Footprint, ...]
PlanBeside = Callable[[PlanInput, Shares], Plan]  # on a machine where nothing runs, and these shares are kept free


def divide(inputs: Sequence[PlanInput], free: FreeMemory, plan: PlanBeside) -> Shares:
    """One that cannot run beside those before it gets no share."""
    members: list[tuple[PlanInput, Plan]] = []
    shares: Shares = ()
    for wanted in inputs:
        if (alone := plan(wanted, ())).fits:
            trial = _shares([*members, (wanted, alone)], free, plan)
            if all(plan(each, trial).fits for each, _ in (*members, (wanted, alone))):
                members.append((wanted, alone))
                shares = trial
    return shares


def split(free: int, needs: Sequence[int], wants: Sequence[int]) -> list[int]:
    """Needs are met first, and what is left goes in proportion to what each wants beyond its need."""
    if sum(wants) <= free:
        return list(wants)
    if sum(needs) >= free:
        return _in_proportion(max(0, free), needs)
    extras = _in_proportion(free - sum(needs), [want - need for need, want in zip(needs, wants, strict=True)])
    return [need + extra for need, extra in zip(needs, extras, strict=True)]


def _in_proportion(total: int, weights: Sequence[int]) -> list[int]:
    """Nothing is left over, which the first to start would take."""
    marks = [total * passed // max(1, sum(weights)) for passed in itertools.accumulate(weights, initial=0)]
    return [end - start for start, end in itertools.pairwise(marks)]


def _shares(members: Sequence[tuple[PlanInput, Plan]], free: FreeMemory, plan: PlanBeside) -> Shares:
    """The cards first, since what they cannot hold comes to the host."""
    cards: list[dict[str, int]] = [{} for _ in members]
    for uuid, vram in free.gpus.items():
        uses = [[gpu for gpu in alone.gpus if gpu.uuid == uuid] for _, alone in members]
        needs = [sum(gpu.used_mib - gpu.expert_mib for gpu in use) for use in uses]
        wants = [sum(gpu.used_mib for gpu in use) for use in uses]
        for card, mib in zip(cards, split(vram // MIB, needs, wants), strict=True):
            card[uuid] = mib * MIB
    inputs = [wanted for wanted, _ in members]
    on_cards = tuple(
        Footprint(name=each.name, file=each.file.resolve(), mapped=0, private=0, gpus=card)
        for each, card in zip(inputs, cards, strict=True)
    )
    plans = [plan(each, on_cards) if free.gpus else alone for each, alone in members]
    entries = [Footprint.of(each.name, each.file, its) for each, its in zip(inputs, plans, strict=True)]
    mapped = {entry.file: entry.mapped for entry in sorted(entries, key=lambda entry: entry.mapped)}
    wants = [entry.private for entry in entries]
    needs = [want - _cache_to_spare(each.settings, its) for want, each, its in zip(wants, inputs, plans, strict=True)]
    privates = split(free.host - sum(mapped.values()), needs, wants)
    return tuple(
        entry.model_copy(update={"private": private, "gpus": card})
        for entry, private, card in zip(entries, privates, cards, strict=True)
    )


def _cache_to_spare(settings: Settings, plan: Plan) -> int:
    if settings.context or settings.cache_tokens:
        return 0
    return plan.allocated(HOST, "cache") * max(0, plan.cache_tokens - LEAST_CONTEXT) // plan.cache_tokens
