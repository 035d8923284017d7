"""Sizes in bytes: their units, their rounding, and how people read them."""

MIB = 1 << 20
GIB = 1 << 30


def format_bytes(count: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (1 << 10, "KiB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} bytes"


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
