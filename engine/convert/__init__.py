"""Turns a transformers checkpoint into a GGUF file. Only data is read: no code from a checkpoint ever runs."""

from engine.convert.checkpoint import checkpoint_files
from engine.convert.conversion import convert
from engine.convert.encoding import KINDS
from engine.convert.families import check_config
from engine.settings import OutputType

__all__ = ["KINDS", "OutputType", "check_config", "checkpoint_files", "convert"]
