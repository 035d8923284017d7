"""Divides the machine's memory between the models that are set to run. What runs now has no part in it."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from appliance.planning.promises import Entry
from engine.graph.graph import Graph
from engine.planner.plan import HOST, Plan
from engine.planner.sizing import LEAST_CONTEXT
from engine.settings import Settings
from engine.units import MIB


@dataclass(frozen=True)
class Subject:
    """What a plan is made for."""

    name: str | None  # in the library
    file: Path
    graph: Graph
    settings: Settings


@dataclass(frozen=True)
class Supply:
    """The bytes that would be free with no worker running."""

    host: int
    gpus: Mapping[str, int]  # by UUID


Shares = tuple[Entry, ...]
PlanBeside = Callable[[Subject, Shares], Plan]  # on a machine where nothing runs, and these shares are kept free


def divide(subjects: Sequence[Subject], supply: Supply, plan: PlanBeside) -> Shares:
    """One that cannot run beside those before it gets no share."""
    members: list[tuple[Subject, Plan]] = []
    shares: Shares = ()
    for subject in subjects:
        if (alone := plan(subject, ())).fits:
            trial = _shares([*members, (subject, alone)], supply, plan)
            if all(plan(each, trial).fits for each, _ in (*members, (subject, alone))):
                members.append((subject, alone))
                shares = trial
    return shares


def split(supply: int, needs: Sequence[int], wants: Sequence[int]) -> list[int]:
    """Needs are met first, and what is left goes in proportion to what each wants beyond its need."""
    if sum(wants) <= supply:
        return list(wants)
    if sum(needs) >= supply:
        return _in_proportion(max(0, supply), needs)
    extras = _in_proportion(supply - sum(needs), [want - need for need, want in zip(needs, wants, strict=True)])
    return [need + extra for need, extra in zip(needs, extras, strict=True)]


def _in_proportion(total: int, weights: Sequence[int]) -> list[int]:
    """Nothing is left over, which the first to start would take."""
    marks = [total * passed // max(1, sum(weights)) for passed in itertools.accumulate(weights, initial=0)]
    return [end - start for start, end in itertools.pairwise(marks)]


def _shares(members: Sequence[tuple[Subject, Plan]], supply: Supply, plan: PlanBeside) -> Shares:
    """The cards first, since what they cannot hold comes to the host."""
    cards: list[dict[str, int]] = [{} for _ in members]
    for uuid, free in supply.gpus.items():
        uses = [[gpu for gpu in alone.gpus if gpu.uuid == uuid] for _, alone in members]
        needs = [sum(gpu.used_mib - gpu.expert_mib for gpu in use) for use in uses]
        wants = [sum(gpu.used_mib for gpu in use) for use in uses]
        for card, mib in zip(cards, split(free // MIB, needs, wants), strict=True):
            card[uuid] = mib * MIB
    subjects = [subject for subject, _ in members]
    on_cards = tuple(
        Entry(name=each.name, file=each.file.resolve(), mapped=0, private=0, gpus=card)
        for each, card in zip(subjects, cards, strict=True)
    )
    plans = [plan(each, on_cards) if supply.gpus else alone for each, alone in members]
    entries = [Entry.of(each.name, each.file, its) for each, its in zip(subjects, plans, strict=True)]
    mapped = {entry.file: entry.mapped for entry in sorted(entries, key=lambda entry: entry.mapped)}
    wants = [entry.private for entry in entries]
    needs = [want - _cache_to_spare(each.settings, its) for want, each, its in zip(wants, subjects, plans, strict=True)]
    privates = split(supply.host - sum(mapped.values()), needs, wants)
    return tuple(
        entry.model_copy(update={"private": private, "gpus": card})
        for entry, private, card in zip(entries, privates, cards, strict=True)
    )


def _cache_to_spare(settings: Settings, plan: Plan) -> int:
    if settings.context or settings.cache_tokens:
        return 0
    return plan.allocated(HOST, "cache") * max(0, plan.cache_tokens - LEAST_CONTEXT) // plan.cache_tokens
