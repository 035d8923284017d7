"""Chat templates: the same text as transformers, and no harm from a bad one."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import transformers

from engine.errors import MoeboxError
from engine.modelfile.model import open_model
from engine.text.template import ChatTemplate, _start_sandbox
from tests.support import needs
from tests.support.models import ROOT, tiny_gguf, tiny_tokenizer

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "你好 <b>&'\"\r\n{{ 7 * 7 }}\u2028🙂"},
    {"role": "assistant", "content": " Hi ", "tool_calls": None},
    {"role": "user", "content": "again"},
]
TOOLS = [{"type": "function", "function": {"name": "天气", "description": "a < b", "parameters": {}}}]
FOREVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def chat_template(source):
    return contextlib.closing(ChatTemplate(open_model(tiny_gguf("llama")).metadata, source))


def say(text):
    return [{"role": "user", "content": text}]


def assert_same_as_transformers(source, messages, **variables):
    oracle = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny_tokenizer(), bos_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=source
    )

    def expected():
        return oracle.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **variables)

    with chat_template(source) as template:
        before, text = expected(), template.render(messages, **variables)
    assert text in (before, expected())  # the date may turn meanwhile


@pytest.mark.parametrize(
    "source",
    [
        "{{ bos_token }}{{ messages | tojson }}{{ eos_token }}{{ unk_token }}{{ tools is none }}\n",
        "{{ messages | tojson(indent=2, sort_keys=true) }}{{ messages | tojson(true, separators=(',', ':')) }}",
        "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n  {{ m.content | trim }}\n"
        "  {% if m.role == 'assistant' %}{% break %}{% endif %}\n{% endfor %}",
        "{% set x = 1 %}{% for m in messages %}{% generation %}{% set x = 2 %}{{ loop.index }}{{ m.content }}"
        "{% endgeneration %}{{ x }}{% endfor %}",
        "{% set n = namespace(a=0) %}{% for m in messages %}{% set n.a = n.a + 1 %}{% endfor %}{{ n.a }}{{ extra }}",
        "{{ strftime_now('%d %b %Y') }}\r\n{{ add_generation_prompt }}",
    ],
)
def test_the_same_text_as_transformers(source):
    assert_same_as_transformers(source, MESSAGES, extra=[1])


@pytest.mark.parametrize("repo", [needs.SMOLLM, needs.GRANITE])
def test_published_templates(repo):
    source = json.loads((needs.checkpoint(repo) / "tokenizer_config.json").read_text())["chat_template"]
    assert_same_as_transformers(source, MESSAGES)
    assert_same_as_transformers(source, MESSAGES[1:], tools=TOOLS)


def test_the_files_own_template_is_the_default():
    with chat_template(None) as template:
        assert template.render(say("hi")) == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


def test_a_template_may_change_its_lists_and_no_change_outlasts_the_request():
    source = "{% set seen = [] %}{% set _ = seen.append(messages.pop().content) %}{{ seen }}{{ messages }}"
    messages = say("hi")
    with chat_template(source) as template:
        assert [template.render(messages) for _ in range(2)] == ["['hi'][]"] * 2


def test_no_template():
    metadata = open_model(tiny_gguf("llama")).metadata
    values = {key: value for key, value in metadata.values.items() if key != "tokenizer.chat_template"}
    with pytest.raises(MoeboxError, match=r"has no chat template.*--chat-template"):
        ChatTemplate(replace(metadata, values=values), None).render(say("hi"))


def test_a_syntax_error():
    with chat_template("{% if %}") as template, pytest.raises(MoeboxError, match="Expected an expression"):
        template.render(say("hi"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.clear() }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ messages[0].content * 2000000000 }}", "1024 MiB of memory"),
        ("{% for a in range(99999) %}{{ messages[0].content * 99999 }}{% endfor %}", "32,000,000 characters"),
        (FOREVER, "longer than the limit"),
        ("{{ 9 ** (9 ** (8 + messages | length)) }}", "longer than the limit"),
    ],
)
def test_a_bad_template_fails_one_request(monkeypatch, body, message):
    if message == "longer than the limit":
        monkeypatch.setattr("engine.text.template.MAX_SECONDS", 1.0)
    with chat_template(f"{{% if messages[0].content == 'bad' %}}{body}{{% endif %}}fine") as template:
        with pytest.raises(MoeboxError, match=message):
            template.render(say("bad"))
        assert template.render(say("good")) == "fine"


def test_threads_get_their_own_answers():
    texts = [str(number) * 50_000 for number in range(32)]
    with chat_template("{{ messages[0].content }}") as template, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: template.render(say(text)), texts)) == texts


PARENT = """
import pathlib, sys, threading
from engine.modelfile.model import open_model
from engine.text import template
template.MAX_SECONDS = 1.0
chat = template.ChatTemplate(open_model(pathlib.Path(sys.argv[1])).metadata, sys.argv[2])
chat.render([])
threading.Timer(0.2, print, ["rendering"], {"flush": True}).start()
chat.render([{}])
input()
"""


@pytest.mark.parametrize("body", ["idle", FOREVER], ids=["idle", "busy"])
def test_the_sandbox_dies_with_its_parent(body):
    command = [sys.executable, "-c", PARENT, tiny_gguf("llama"), f"{{% if messages %}}{body}{{% endif %}}"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=ROOT
    ) as parent:
        assert parent.stdout.readline() == b"rendering\n"
        parent.kill()
        # The sandbox shares its parent's stderr, so the pipe ends only when both have gone.
        assert parent.communicate(timeout=60) == (b"", b"")


def test_a_sandbox_whose_parent_has_gone_ends_in_silence(capfd):
    with _start_sandbox() as sandbox:
        sandbox.stdout.close()
        sandbox.stdin.write(b'["Hello", {}]\n')
    assert capfd.readouterr().err == ""
