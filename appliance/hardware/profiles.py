"""Chooses among the hardware profiles in profiles/cpu and profiles/gpu, and explains the choice."""

from importlib.resources import files
from typing import TypeVar

import yaml
from pydantic import BaseModel, ConfigDict

from appliance.hardware.detect import DetectedMachine
from engine.planner.machine import Cpu, Machine, Profile
from engine.settings import Isa


class ProfileFile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str  # the file's
    effect: str


class CpuMatch(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    arch: str | None = None
    flags: tuple[str, ...] = ()

    def unmet_by(self, cpu: Cpu) -> str | None:
        if self.arch not in (None, cpu.arch):
            return f"it is for {self.arch}, and this CPU is {cpu.arch}"
        missing = [flag for flag in self.flags if flag not in cpu.flags]
        return f"this CPU lacks {', '.join(missing)}" if missing else None


class CpuProfile(ProfileFile):
    rank: int  # of the profiles that match, the highest wins
    match: CpuMatch
    isa: Isa


Kind = TypeVar("Kind", bound=ProfileFile)


def choose_profile(machine: Machine) -> Profile:
    ranked = sorted(_load("cpu", CpuProfile), key=lambda profile: -profile.rank)
    matching = [profile for profile in ranked if not profile.match.unmet_by(machine.cpu)]
    cpu = matching[0]  # the portable profile matches everything
    (gpu,) = _load("gpu", ProfileFile)

    because = f", because this CPU has {', '.join(cpu.match.flags)}" if cpu.match.flags else ""
    reasons = [f"The CPU profile is {cpu.name}{because}. {cpu.effect}"]
    for better in ranked[: ranked.index(cpu)]:
        reasons.append(f"The {better.name} profile is passed over: {better.match.unmet_by(machine.cpu)}.")
    reasons.append(f"The GPU profile is {gpu.name}. {gpu.effect}")
    for card in dict.fromkeys(card.name for card in machine.gpus):
        reasons.append(f"The {card} was found but is not used: this version of Moebox has only the CPU engine.")
    if isinstance(machine, DetectedMachine):
        reasons += machine.notes
    return Profile(f"{cpu.name}+{gpu.name}", tuple(profile.isa for profile in matching), tuple(reasons))


def _load(folder: str, kind: type[Kind]) -> list[Kind]:
    return [
        kind(name=file.name.removesuffix(".yaml"), **yaml.safe_load(file.read_bytes()))
        for file in (files("profiles") / folder).iterdir()
        if file.name.endswith(".yaml")
    ]
