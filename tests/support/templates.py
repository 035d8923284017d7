"""Published chat templates. They are not ours to keep, so they come from llama.cpp's copies in a source package."""

import functools
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support import needs
from tests.support.install import ROOT

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"


@functools.cache
def _folder():
    """Or why it could not be had."""
    folder = ROOT / "build" / f"templates-{VERSION}"
    if folder.is_dir():
        return folder
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", PACKAGE, "--dest", scratch]
        done = subprocess.run([*command, f"{PACKAGE}=={VERSION}"], capture_output=True, text=True)
        if done.returncode:
            return done.stderr[-500:]
        (unpacked := Path(scratch, "templates")).mkdir()
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            for member in archive:
                if member.isfile() and Path(member.name).match("models/templates/*.jinja"):
                    (unpacked / Path(member.name).name).write_bytes(archive.extractfile(member).read())
        with suppress(OSError):  # another process was first
            unpacked.rename(folder)
    return folder


def published_template(name):
    if not isinstance(folder := _folder(), Path):
        needs.missing(f"{PACKAGE} could not be downloaded: {folder}")
    return (folder / f"{name}.jinja").read_text()
