"""Coverage-guided fuzzing, from a file's bytes to its plan. docs/internals/development.md says how to run it."""

import io
import os
import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["engine"]):
    from tests.support import headers


class Choices(random.Random):
    """Takes its choices from the fuzzer's bytes, and zeros when they run out."""

    def __init__(self, data):
        self._data = io.BytesIO(data)

    def getrandbits(self, bits):
        return int.from_bytes(self._data.read(-(-bits // 8)), "little") % (1 << bits)


def try_input(data):
    """Bytes that begin as GGUF does are a file. Any others choose a model and its mutations."""
    if data.startswith(b"GGUF"):
        path = folder / "raw.gguf"
        path.write_bytes(data)
        os.truncate(path, 1 << 26)
    else:
        choices = Choices(data)
        path = headers.write_mutant(folder, *choices.choice(models), choices)
    headers.outcome(path)


models = [headers.parts(Path(argument)) for argument in sys.argv if argument.endswith(".gguf")]
with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    atheris.Setup([argument for argument in sys.argv if not argument.endswith(".gguf")], try_input)
    atheris.Fuzz()
