"""The paths of models: they may hold any character but a control character, and a pull takes none that is in use."""

import pytest

from appliance.library.refs import parse_ref
from engine.errors import MoeboxError
from engine.modelfile.model import open_model
from tests.support.daemon import wait_for

NAMES = ["my\u3000models", "my\u00a0models\u00a0", "9\u202fAM\u200b", "\U0001f469\u200d\U0001f4bb\ue000"]


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_a_model_is_pulled_and_scanned_in_such_a_folder(pull, library, restart, store, weights, tmp_path, name):
    (folder := tmp_path / name).mkdir()
    (first := folder / f"{name}-a.gguf").write_bytes(weights)
    assert pull(folder, "pulled").state == "done"
    (second := folder / f"{name}-b.gguf").write_bytes(weights)
    library.scan(str(folder))
    (view,) = wait_for(lambda: (view := library.scanned()).state == "done" and view).folders
    assert (view.path, view.skipped, view.failure) == (str(folder), (), None)
    assert {model.path for model in store.models()} == {first, second}


def test_a_library_folder_may_end_in_a_wide_space(restart, store, weights, tmp_path, monkeypatch):
    (folder := tmp_path / "models\u3000").mkdir()
    (folder / "m.gguf").write_bytes(weights)
    monkeypatch.setenv("MOEBOX_LIBRARY", f" {folder} ")
    restart()
    assert wait_for(store.models)[0].path == folder / "m.gguf"


def test_a_wide_space_that_was_pasted_after_a_ref_is_dropped(gguf_file):
    for text in ("org/tiny", str(gguf_file)):
        assert parse_ref(f"\u3000{text}\u00a0") == parse_ref(text)


def test_a_repos_file_and_a_search_may_hold_them(pull, library, hub, weights):
    hub.repos["org/tiny"] = {"my\u3000models/m\u00a0-Q8_0.gguf": weights}
    assert pull("org/tiny").state == "done" and library.search("\u200d") == []


def test_the_command_for_a_checkpoint_shows_the_folder_as_it_is(tmp_path):
    (folder := tmp_path / "my\u3000models").mkdir()
    (folder / "config.json").touch(), (folder / "model.safetensors").touch()
    with pytest.raises(MoeboxError, match=f"moebox convert '{folder}' "):
        open_model(folder)


@pytest.mark.parametrize("control", ["\n", "\x1b", "\x85", "\u202e", "\udcff"], ids=ascii)
def test_a_control_character_is_named_and_refused(control):
    with pytest.raises(MoeboxError, match="control character"):
        parse_ref(f"/my{control}models/m.gguf")


def test_a_pull_never_writes_over_another_models_file(pull, home, store, weights):
    """As after a damaged store, when the files in the data folder have been scanned back in."""
    (path := home.model_file("tiny")).parent.mkdir(exist_ok=True)
    path.write_bytes(own := weights + b"of my own")
    assert pull(path, "mine").state == "done"
    with pytest.raises(MoeboxError, match="taken by the file of mine"):
        pull("org/tiny")
    assert path.read_bytes() == own
