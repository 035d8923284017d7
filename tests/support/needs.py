"""Programs and downloads that a test needs. One that is missing skips the test, or fails it in CI."""

import functools
import importlib
import os
import shutil
from pathlib import Path

import pytest

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def missing(reason):
    if os.environ.get("CI", "").lower() not in ("", "0", "false"):
        pytest.fail(f"{reason} (CI must provide it)", pytrace=False)
    pytest.skip(reason)


def program(name, remedy):
    return shutil.which(name) or missing(f"{name} is not installed: {remedy}")


def module(name, remedy):
    try:
        return importlib.import_module(name)
    except ImportError:
        return missing(f"{name} is not installed: {remedy}")


@functools.cache
def _download(repo):
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"]))
    except Exception as error:
        return error


def checkpoint(repo):
    """The folder of a published checkpoint, kept in Hugging Face's cache between runs."""
    result = _download(repo)
    return result if isinstance(result, Path) else missing(f"{repo} could not be downloaded: {result}")
