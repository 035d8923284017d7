"""`moebox hardware`."""

import json
from typing import Annotated

import typer

from appliance.hardware.detect import detect_machine
from appliance.hardware.machine_file import machine_to_dict, machine_to_yaml
from appliance.hardware.profiles import choose_profile


def hardware(as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of YAML.")] = False) -> None:
    """Show the CPU, memory, limits and GPUs of this machine, and the profile that they lead to."""
    machine = detect_machine()
    if as_json:
        print(json.dumps(machine_to_dict(machine), indent=2))
        return
    for reason in choose_profile(machine).reasons:
        print(f"# {reason}")
    print(machine_to_yaml(machine), end="")
