"""A Machine as the document that `moebox hardware` prints. What is unknown or unlimited is left out."""

from dataclasses import asdict
from typing import Any

import yaml

from engine.planner.machine import Machine


def machine_to_dict(machine: Machine) -> dict[str, Any]:
    return _known(
        {
            "cpu": asdict(machine.cpu) | {"flags": list(machine.cpu.flags)},
            "nodes": [_known(asdict(node)) for node in machine.nodes],
            "limits": _known(asdict(machine.limits)) or None,
            "driver": machine.driver,
            "gpus": [_known(asdict(gpu)) for gpu in machine.gpus],
        }
    )


def machine_to_yaml(machine: Machine) -> str:
    """One line for each node and each card."""
    return yaml.safe_dump(machine_to_dict(machine), sort_keys=False, default_flow_style=None, width=float("inf"))


def _known(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
