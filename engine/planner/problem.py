"""All that a plan is made from, once the Machine and the Settings have been turned into budgets and rates."""

from dataclasses import dataclass

from engine.layout.sizing import Sizing
from engine.planner.cards import CardChoice
from engine.planner.costs import OpCost
from engine.planner.footprint import Footprint
from engine.planner.host import Host
from engine.settings import Settings


@dataclass(frozen=True)
class Problem:
    costs: tuple[OpCost, ...]
    footprint: Footprint
    settings: Settings
    wanted: Sizing
    host: Host
    gpus: CardChoice
    ruled: tuple[str, ...] | None  # each op's device, where a rule file says

    @property
    def caches_experts(self) -> bool:
        """A rule file is followed to the letter, unless a cache is asked for as well."""
        return not self.ruled if self.settings.expert_cache is None else self.settings.expert_cache
