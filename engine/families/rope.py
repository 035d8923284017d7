"""Rotary position embedding, as the header describes it."""

from dataclasses import dataclass

from engine.errors import MoeboxError
from engine.graph.builder import Builder
from engine.graph.ops import Angles, Buffer, Rope

MAX_ROTATED = 1 << 14


@dataclass(frozen=True)
class Rotary:
    angles: Buffer
    interleaved: bool

    def apply(self, net: Builder, x: Buffer, head_size: int, offset: int = 0) -> Buffer:
        return net.emit(
            Rope, x.width, x=x, angles=self.angles, head_size=head_size, offset=offset, interleaved=self.interleaved
        )


def rotary(net: Builder, head_size: int, *, interleaved: bool) -> Rotary:
    keys = net.keys.under("rope")
    size = keys.integer("dimension_count", head_size, least=2, most=min(head_size, MAX_ROTATED))
    if size % 2:
        raise keys.invalid("dimension_count", f"is {size}, which is odd")
    base = keys.positive("freq_base", 10000.0)
    frequencies = [base ** (-index / size) for index in range(0, size, 2)]

    scaling = keys.text("scaling.type", "linear")
    if scaling == "linear":
        factor = keys.number("scaling.factor", keys.number("scale_linear", 0.0)) or 1.0  # 0 means unscaled
        frequencies = [each / factor for each in frequencies]
    elif scaling != "none":
        raise MoeboxError(
            f"{keys.source} uses the RoPE scaling {scaling!r:.80}, which is not supported", "choose another model"
        )
    divisors = net.optional("rope_freqs.weight", size // 2)
    angles = net.emit(Angles, size, frequencies=tuple(frequencies), divisors=divisors, magnitude=1.0)
    return Rotary(angles, interleaved)
