"""`moebox hardware`."""

import json
from dataclasses import replace
from typing import Annotated

import typer

from appliance.home import Home


def hardware(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of YAML.")] = False,
    again: Annotated[bool, typer.Option("--measure", help="Measure bandwidth and int8 throughput again.")] = False,
) -> None:
    """Show the CPU, memory, limits and GPUs of this machine, and the profile that they lead to."""
    from appliance.hardware.detect import detect_machine
    from appliance.hardware.machine_file import machine_to_dict, machine_to_yaml
    from appliance.hardware.probe import measure, measured
    from appliance.hardware.profiles import choose_profile

    machine = (measure if again else measured)(detect_machine(), Home.from_environment())
    if as_json:
        print(json.dumps(machine_to_dict(machine), indent=2))
        return
    for reason in choose_profile(replace(machine, notes=())).reasons:
        print(f"# {reason}")
    print(machine_to_yaml(machine), end="")
