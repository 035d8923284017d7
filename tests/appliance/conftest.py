import contextlib

import pytest

from appliance.store import Store
from tests.support import fake_worker
from tests.support.daemon import running_daemon
from tests.support.hub import loopback_hub
from tests.support.models import tiny_checkpoint, tiny_gguf


@pytest.fixture(scope="session")
def gguf_file():
    return tiny_gguf("granitemoe", "Q8_0")


@pytest.fixture(scope="session")
def checkpoint_folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("checkpoint"), "granitemoe")


@pytest.fixture
def store(home):
    with contextlib.closing(Store(home.store_file)) as store:
        yield store


@pytest.fixture(scope="session")
def fake_daemon(tmp_path_factory):
    """A real daemon with fake workers, which tests share. Its folder is too deep for a socket's path."""
    home = tmp_path_factory.mktemp("daemon") / ("deep " * 30) / "home"
    with loopback_hub() as hub:
        env = {"MOEBOX_API_KEY": "the-admin-key", "HF_TOKEN": "hf_secret", "HF_ENDPOINT": hub.url}
        with running_daemon(home, moebox=fake_worker.MOEBOX, **env, **fake_worker.IMPORT_PATH) as daemon:
            yield daemon
