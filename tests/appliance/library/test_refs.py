from pathlib import Path

import pytest

from appliance.errors import Conflict, NotFound
from appliance.home import Home
from appliance.library.names import check_name, default_name, find_model
from appliance.library.quants import choose_quant, list_candidates
from appliance.library.refs import Ref, absolute_ref, is_ref, parse_ref
from appliance.store import StoredModel
from engine.errors import MoeboxError


@pytest.mark.parametrize(
    ("text", "ref", "name"),
    [
        ("org/Model-1.5B", Ref("org/Model-1.5B"), "Model-1.5B"),
        (" org/m:UD-IQ2_M\r\n", Ref("org/m", "UD-IQ2_M"), "m"),
        ("https://huggingface.co/org/m/", Ref("org/m"), "m"),
        ("https://huggingface.co/org/m/tree/main?x=1#top", Ref("org/m"), "m"),
        ("hf.co/org/m:Q8_0", Ref("org/m", "Q8_0"), "m"),
        ("https://huggingface.co/org/m/blob/main/q/m.Q4_0.gguf", Ref("org/m", "m.Q4_0.gguf"), "m"),
        ("https://huggingface.co/org/m/tree/main/UD-IQ2_M", Ref("org/m", "UD-IQ2_M"), "m"),
        ("modelscope:org/m:Q8_0", Ref("org/m", "Q8_0", "modelscope"), "m"),
        ("https://www.modelscope.cn/models/org/m/summary", Ref("org/m", None, "modelscope"), "m"),
        ("modelscope.cn/models/org/m/file/view/master/q%2Fm.gguf?status=2", Ref("org/m", "m.gguf", "modelscope"), "m"),
        ("https://modelscope.cn/models/org/m/tree/master/Q4_K_M", Ref("org/m", "Q4_K_M", "modelscope"), "m"),
        ("https://hf-mirror.com/org/m/resolve/main/m.gguf?download=true", Ref("org/m", "m.gguf"), "m"),
        ("/data/m-00002-of-00003.gguf", Ref("/data/m-00002-of-00003.gguf"), "m"),
        ("/data/my model:v2.gguf", Ref("/data/my model:v2.gguf"), "my-model:v2"),
        ("/data/checkpoint/:F16", Ref("/data/checkpoint", "F16"), "checkpoint"),
    ],
)
def test_a_ref_is_read_and_written_back(text, ref, name):
    assert parse_ref(text) == ref == parse_ref(str(ref))
    assert check_name(default_name(ref)) == name


@pytest.mark.parametrize(
    "text",
    ["", "word", "a/b/c", "../b", "a/b:", "a/\0", "a/" + "b" * 500, "https://example.com/a/b", "hf.co/datasets/a/b"],
)
def test_what_is_no_ref_is_refused(text):
    with pytest.raises(MoeboxError, match="does not name a model"):
        parse_ref(text)


def test_a_ref_past_the_limit_is_told_so():
    with pytest.raises(MoeboxError, match="5,002 characters, and the limit is 4,096"):
        parse_ref("a/" + "b" * 5000)


def test_another_branch_is_not_taken_for_main():
    with pytest.raises(MoeboxError, match="main branch"):
        parse_ref("https://huggingface.co/org/m/tree/v2")


def test_only_local_paths_are_made_absolute(tmp_path, monkeypatch):
    (tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    for local in ("a/b", "a/b:F16", "gone.gguf", "~no-such-user/a.gguf"):
        assert absolute_ref(local) == f"{tmp_path}/{local}"
    for remote in ("a/c", "a/c:m.gguf", "hf.co/a/c/blob/main/m.gguf", "x" * 5000):
        assert absolute_ref(remote) == remote


@pytest.mark.parametrize("name", ["", "../x", "/x", "a//b", "a/", "a b", "<b>", "-x", "a\n", "x" * 201])
def test_bad_names_are_refused(name):
    with pytest.raises(MoeboxError, match="cannot be a model's name"):
        check_name(name)


def test_names_that_look_alike_get_files_of_their_own():
    home = Home(Path("/home"))
    files = {home.model_file(check_name(name)) for name in ("a/b", "a:b", "a-b", "A-b", "模型", "模" * 200)}
    assert len(files) == 6
    assert {file.parent for file in files} == {Path("/home/models")}


def test_a_ref_finds_its_model_unless_it_is_ambiguous():
    models = [StoredModel(name, f"org/m:{name}", Path(), 1, "llama") for name in ("Q8_0", "Q4_0")]
    assert find_model(models, "ORG/m:q4_0").name == "Q4_0"
    assert find_model(models[:1], "https://huggingface.co/org/m").name == "Q8_0"
    with pytest.raises(Conflict, match="Q8_0, Q4_0"):
        find_model(models, "org/m")
    with pytest.raises(NotFound, match="did you mean Q8_0"):
        find_model(models, "Q8_")


def test_quants_are_told_apart():
    candidates = list_candidates(
        [
            "Qwen3-Q4_K.gguf",
            "Qwen3.q4_k_m.gguf",
            "UD/Qwen3-UD-IQ2_M.gguf",
            "a-F16.gguf",
            "b c-F16.gguf",
            "big-BF16-00001-of-00002.gguf",
            "big-BF16-00002-of-00002.gguf",
            "Q2_K/model-00001-of-00001.gguf",
            "i1-Q3_K_M-imatrix.gguf",
            "vision-Q4_K.gguf",
            "README.md",
        ]
    )

    def choose(wanted):
        return choose_quant("o/r", candidates, wanted, lambda path: not path.startswith("vision"))

    assert choose("q4_k") == ("Q4_K", "Qwen3-Q4_K.gguf")
    for wanted, path in {
        "Qwen3-Q4_K.gguf": "Qwen3-Q4_K.gguf",
        "b-c-F16.gguf": "b c-F16.gguf",
        "UD": "UD/Qwen3-UD-IQ2_M.gguf",
        "Q2_K": "Q2_K/model-00001-of-00001.gguf",
        "big-BF16-00002-of-00002.gguf": "big-BF16-00001-of-00002.gguf",
    }.items():
        assert choose(wanted) == (wanted, path)
    for wanted in (None, "F16", "Q5_K"):
        with pytest.raises(
            MoeboxError, match=r"of Q2_K, Q4_K, Q4_K_M, UD-IQ2_M, a-F16.gguf, b-c-F16.gguf, BF16, Q3_K_M$"
        ):
            choose(wanted)


def test_a_ref_is_told_from_words_to_search_for():
    assert all(map(is_ref, ("org/m", " hf.co/org/m\r\n", "/my models/m.gguf", "modelscope:org/m", "a/b/c")))
    assert not any(map(is_ref, ("", "qwen3 30b", "deepseek", "r1 / v3")))


def test_the_hubs_are_told_apart_and_auto_stands_for_any_quant():
    pulled = parse_ref("modelscope:org/m:Q8_0")
    assert parse_ref("modelscope:org/m:AUTO").covers(pulled) and not parse_ref("org/m").covers(pulled)
