"""Graphics cards that NVML does not list, from the PCI bus, so that their owner learns why they go unused."""

from pathlib import Path

from appliance.hardware.kernel_files import read_text

CLASSES = ("0x03", "0x12")  # display controllers, and processing accelerators such as AMD's Instinct
UNSUPPORTED = {"0x1002": "AMD", "0x8086": "Intel"}  # a server's management chip draws a screen too, and is no GPU
NVIDIA = "0x10de"


def unlisted_cards(root: Path, *, nvidia_listed: bool) -> list[str]:
    """A container sees the whole bus and only the cards that it was given, so some NVIDIA cards unlisted is normal."""
    notes = []
    for device in sorted((root / "sys/bus/pci/devices").glob("*")):
        if not read_text(device / "class").startswith(CLASSES):
            continue
        vendor = read_text(device / "vendor")
        where = f"at PCI {device.name} (device {read_text(device / 'device')})"
        if vendor in UNSUPPORTED:
            notes.append(f"The {UNSUPPORTED[vendor]} GPU {where} is unsupported: Moebox uses only NVIDIA cards.")
        elif vendor == NVIDIA and not nvidia_listed:
            notes.append(
                f"The NVIDIA GPU {where} is out of reach: install NVIDIA's driver, or give the container the card."
            )
    return notes
