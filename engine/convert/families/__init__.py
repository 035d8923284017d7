"""The checkpoints that can be converted, by the `model_type` of their config.json."""

from typing import Any

from engine.convert.checkpoint import USE_GGUF
from engine.convert.documents import parse
from engine.convert.families.decoder import Decoder
from engine.convert.families.granitemoe import GraniteMoe
from engine.convert.families.llama import Llama
from engine.errors import MoeboxError

FAMILIES: dict[str, type[Decoder]] = {
    "granitemoe": GraniteMoe,
    "llama": Llama,
}


def parse_config(config: dict[str, Any]) -> Decoder:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise MoeboxError(
            f"config.json has the model_type {family!r}, which Moebox cannot convert",
            f"choose a model of one of these types: {', '.join(FAMILIES)}",
        )
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise MoeboxError(
            f"the checkpoint is already quantised ({method or 'it has a quantization_config'})",
            f"convert the model's original checkpoint, or {USE_GGUF}",
        )
    return parse(FAMILIES[family], config, "config.json")


def check_config(config: dict[str, Any]) -> None:
    """Refuses a config.json that cannot be converted, so that no weight need be downloaded to find out."""
    parse_config(config)
