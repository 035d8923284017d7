"""Hubs and folders at each limit, and one past it. The limits that take long to reach are lowered."""

import httpx
import pytest

from appliance.library import scan, survey
from appliance.library.hubs import hub as hubs
from appliance.library.hubs import huggingface, modelscope
from appliance.library.library import MAX_SEARCH_CHARS
from engine.errors import MoeboxError
from tests.support.daemon import wait_for


def fill(hub, count):
    """To that many files in all."""
    files = hub.repos["org/tiny"]
    files |= {f"{number}.txt": b"" for number in range(len(files), count)}


def test_the_pages_of_a_repo_on_hugging_face(pull, hub, monkeypatch):
    monkeypatch.setattr(huggingface, "MAX_PAGES", 3)
    hub.page_size = 2
    fill(hub, 6)
    assert pull("org/tiny").state == "done"
    fill(hub, 7)
    assert "over 3 pages" in pull("org/tiny", "second").failure.cause


def test_the_longest_listing_that_modelscope_cannot_have_cut(pull, hub):
    fill(hub, modelscope.MAX_ENTRIES)
    assert pull("modelscope:org/tiny").state == "done"
    fill(hub, modelscope.MAX_ENTRIES + 1)
    assert "only the first 3,000" in pull("modelscope:org/tiny", "second").failure.cause


def test_the_size_of_a_hubs_reply(pull, hub, monkeypatch):
    size = len(httpx.get(f"{hub.url}/api/models/org/tiny/tree/main", trust_env=False).content)
    monkeypatch.setattr(hubs, "MAX_REPLY_BYTES", size)
    assert pull("org/tiny").state == "done"
    monkeypatch.setattr(hubs, "MAX_REPLY_BYTES", size - 1)
    assert "the hub's reply is over" in pull("org/tiny", "second").failure.cause


def test_the_text_of_a_search(library):
    assert library.search("x" * MAX_SEARCH_CHARS) == []
    with pytest.raises(MoeboxError, match=f"up to {MAX_SEARCH_CHARS} characters"):
        library.search("x" * (MAX_SEARCH_CHARS + 1))


def test_the_files_of_a_repo_that_are_compared(library, hub, weights, monkeypatch):
    def compared(count):
        hub.repos[repo := f"org/of-{count}"] = {f"{number}.gguf": weights for number in range(count)}
        return wait_for(lambda: (view := library.quants(repo)).state != "reading" and view)

    monkeypatch.setattr(survey, "MAX_FILES", 3)
    assert [row.state for row in compared(3).quants] == ["fits"] * 3
    assert "has 4 GGUF files, and up to 3 are compared" in compared(4).failure.cause


def test_a_scan_that_stops_keeps_what_it_has_found_and_says_so(library, tmp_path, weights, monkeypatch):
    def scanned():
        library.scan(str(disk))
        (folder,) = wait_for(lambda: (view := library.scanned()).state == "done" and view).folders
        return folder.models, [each.failure.cause for each in folder.skipped]

    monkeypatch.setattr(scan, "MAX_ENTRIES", 3)
    (disk := tmp_path / "disk").joinpath("more").mkdir(parents=True)
    for name in ("first.gguf", "more/last.gguf"):
        (disk / name).write_bytes(weights)
    assert scanned() == (("first", "last"), [])
    (disk / "more/README.md").touch()
    assert scanned() == (("first",), [f"the scan of {disk} stopped after 3 files"])
