"""The Connect page has the manual's recipes for agents, which tests/docs/test_agents.py runs."""

import html
import json
import re
import shlex
import tomllib

import pytest

from engine.settings import Settings
from tests.docs.pages import page
from tests.webui.reading import NAME


@pytest.mark.parametrize("context", [512, None])
def test_the_agents_recipes_are_the_manuals(owner, services, model_file, context):
    services.models.set_settings(NAME, Settings(context=context))
    shown = owner.get(f"/models/{NAME}?tab=connect").text
    blocks = [html.unescape(re.sub("<[^>]+>", "", each)) for each in re.findall("(?s)<pre.*?</pre>", shown)]
    for language, holding, read in [
        ("json", "@ai-sdk", json.loads),
        ("toml", "wire_api", tomllib.loads),
        ("sh", "claude", lambda text: set(shlex.split(text))),
    ]:
        (ours,) = (read(block) for block in blocks if holding in block)
        manual = page("clients").block(language, holding).replace("http://127.0.0.1:8470", "").replace("qwen", NAME)
        assert not context or ours == read(manual.replace("65536", "512").replace("16384", "128"))
        assert context or not re.search("context|None", str(ours), re.IGNORECASE)
