"""A conversation reaches each template in the form that it expects."""

import contextlib
from dataclasses import replace

import pytest

from engine.modelfile.model import open_model
from engine.text.dialect import Chat, Dialect, ToolsError, call_turn
from engine.text.replies import granite, hermes, kimi
from engine.text.replies.parser import State
from engine.text.template import ChatTemplate
from tests.support.models import tiny_gguf
from tests.support.replies import HERMES, NOW

ASKED = [{"role": "user", "content": "Go."}]
CALLED = [
    *ASKED,
    {"role": "assistant", "content": "", "tool_calls": [call_turn("call_9", "now", {"é": True})]},
    {"role": "tool", "content": "Noon.", "tool_call_id": "call_9"},
]
PLAIN = "{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]{{ m.content }}{% endfor %}"


def write(source, chat, reasoning=None, **keys):
    metadata = open_model(tiny_gguf("llama")).metadata
    with contextlib.closing(ChatTemplate(replace(metadata, values={**metadata.values, **keys}), source)) as template:
        return Dialect(template, reasoning).write(chat)


@pytest.mark.parametrize(
    "arguments", ["call.function.arguments | tojson", "call.function.arguments", "'' + call.function.arguments"]
)
def test_arguments_are_objects_or_strings_as_the_template_needs(arguments):
    source = HERMES.replace("{{ call.function | tojson }}", f'{{"name": "now", "arguments": {{{{ {arguments} }}}}}}')
    assert '{"name": "now", "arguments": {"é": true}}' in write(source, Chat(CALLED, (NOW,)))[0]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (PLAIN + "{# <tool_call></tool_call> arguments #}", "ignores tools"),
        ("{{ tools }}", "does not know"),
        (HERMES.replace("call.function | tojson", "call.function.arguments.values() | join"), "does not know"),
    ],
)
def test_tools_are_refused_where_the_format_would_be_a_guess(source, cause):
    with pytest.raises(ToolsError, match=cause):
        write(source, Chat(ASKED, (NOW,)))


def test_a_files_tool_use_template_is_for_requests_with_tools():
    keys = {"tokenizer.chat_template.tool_use": HERMES}
    prompt, expected = write(None, Chat(ASKED, (NOW,)), **keys)
    assert (NOW.description in prompt, expected.calls) == (True, hermes.FORMAT)
    assert write(None, Chat(ASKED), **keys)[0] == write(None, Chat(ASKED))[0]


@pytest.mark.parametrize(
    ("calls", "written"),
    [
        (granite.FORMAT, '<|tool_call|>[{"name": "now", "arguments": {"é": true}}][tool_responsecall_9]Noon.'),
        (kimi.FORMAT, "[toolfunctions.now:0]Noon."),
    ],
)
def test_a_format_rewrites_the_history(calls, written):
    assert write(f"{{# {' '.join(calls.signs)} #}}{PLAIN}", Chat(CALLED))[0].endswith(written)


@pytest.mark.parametrize(
    ("source", "prompt"),
    [
        (PLAIN, "[user]Go.[system]Late."),
        (PLAIN.replace("messages", "messages | sort(attribute='role')"), "[user]Go.\n\nLate."),
        (PLAIN.replace("messages", "messages if m.role != 'system'"), "[user]Go.\n\nLate."),
    ],
)
def test_a_late_system_message_keeps_its_place(source, prompt):
    assert write(source, Chat([*ASKED, {"role": "system", "content": "Late."}]))[0] == prompt


@pytest.mark.parametrize(
    ("source", "setting", "think", "prompt", "start"),
    [
        ("><think>\n\n", None, None, "><think>\n", State.REASONING),
        ("><think>", "off", None, "><think></think>\n\n", State.START),
        ("><think>", "off", True, "><think>", State.REASONING),
        (">{# </think> #}", None, False, "><think>\n</think>\n\n", State.START),
        (">{# </think> #}", None, True, ">", State.START),
        (">", "on", None, "><think>\n", State.REASONING),
        (">", "off", None, ">", State.START),
        (">{# <|channel|>analysis<|message|> #}<|end|><|start|>assistant", "on", None, None, State.REASONING),
    ],
)
def test_reasoning_is_switched(source, setting, think, prompt, start):
    written, expected = write(source, Chat(ASKED, think=think), setting)
    assert (written, expected.start) == (prompt or written, start)


def test_an_answer_is_continued():
    assert write("><think>", Chat(ASKED, prefill="{"))[0] == "><think></think>\n\n{"
