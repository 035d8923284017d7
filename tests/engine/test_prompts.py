"""All of a request reaches the model, after one BOS, or a warning says what did not."""

import contextlib
from dataclasses import replace

import pytest

from engine.errors import MoeboxError
from engine.modelfile.model import open_model
from engine.server.generation.prompts import prepare
from engine.server.loading import Loaded
from engine.text.dialect import Chat, Dialect, call_turn
from engine.text.quoting import Quoting
from engine.text.replies.format import Tool
from engine.text.template import ChatTemplate
from engine.text.tokenizer import Tokenizer
from tests.support.models import tiny_gguf, tiny_tokenizer
from tests.support.scripted import Script, started
from tests.support.vocabularies import convert_vocabulary, sentencepiece_model

PLAIN = "{{ messages[0].content }}"


def chat(text="Go.", **fields):
    return Chat([{"role": "user", "content": text}], **fields)


def changed(metadata, **changes):
    values = dict(metadata.values) | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return replace(metadata, values={key: value for key, value in values.items() if value is not None})


@contextlib.contextmanager
def preparing(metadata, source=PLAIN):
    tokenizer = Tokenizer(metadata)
    with contextlib.closing(ChatTemplate(metadata, source)) as template:
        parts = tokenizer, Dialect(template, None), Quoting(tokenizer, template)
        yield tokenizer, lambda prompt: prepare(prompt, *parts, 4096)


def text_of(tokenizer, prepared):
    return b"".join(map(tokenizer.token_bytes, prepared.tokens)).decode()


@pytest.fixture(scope="module")
def tiny():
    return open_model(tiny_gguf("llama")).metadata


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    return convert_vocabulary(folder, 700, bos=1)


@pytest.fixture(scope="module")
def gappy(tmp_path_factory):
    """A vocabulary with no token for byte 4, nor for byte 0xF3, and transformers' tokenizer."""
    folder, whole = tmp_path_factory.mktemp("gappy"), tiny_tokenizer()
    own = whole.from_str(whole.to_str().replace('"Ą"', '"gap"').replace('"ó"', '"gap2"'))
    own.save(str(folder / "tokenizer.json"))
    return convert_vocabulary(folder, 512, bos=0), own


@pytest.mark.parametrize("written", ["", "{{ bos_token }}", "{{ bos_token * 2 }}", " {{ '\n' + bos_token }}"])
def test_a_chat_has_one_bos_whatever_the_template_writes(tiny, written):
    with preparing(changed(tiny, add_bos_token=True), written + PLAIN) as (tokenizer, prepared):
        assert prepared(chat()).tokens == [tokenizer.bos, *tokenizer.encode("Go.", add_special=False)]


def test_a_count_has_the_bos_and_a_reply_the_warning(gappy):
    metadata, script = changed(gappy[0], add_bos_token=True), Script()
    tokenizer, fields = Tokenizer(metadata), {"messages": chat("Go.\x04").messages}
    with started(load=lambda _: Loaded(script, tokenizer, ChatTemplate(metadata, PLAIN))) as server:
        server.service.wait_until_ready()
        counted, reply = server.http.post("/v1/messages/count_tokens", json=fields).json(), server.ask(**fields).json()
    assert script.read == tokenizer.encode("Go.", add_special=True)
    assert counted == {"input_tokens": len(script.read), "warnings": reply["warnings"]}
    assert "0x04" in reply["warnings"][0]


def test_a_file_that_wants_no_bos_gets_only_its_templates(tiny):
    with preparing(changed(tiny, add_bos_token=False), "{{ bos_token if lead }}" + PLAIN) as (tokenizer, prepared):
        assert tokenizer.bos not in prepared(chat()).tokens
        assert prepared(chat(variables={"lead": True})).tokens.count(tokenizer.bos) == 1


@pytest.mark.parametrize("flag", [True, None])
def test_a_chat_begins_as_a_completion_does_and_keeps_the_bos_of_later_turns(pieces, flag):
    with preparing(changed(pieces, add_bos_token=flag), PLAIN + "{{ bos_token if again }}") as (tokenizer, prepared):
        assert prepared(chat()).tokens == prepared("Go.").tokens == tokenizer.encode("Go.", add_special=True)
        assert prepared(chat(variables={"again": True})).tokens == [*prepared("Go.").tokens, tokenizer.bos]
        assert text_of(tokenizer, prepared(chat("<s>Go."))) == " <s>Go."


def test_a_completion_that_writes_bos_gets_no_second_and_tokens_are_kept(tiny):
    with preparing(changed(tiny, add_bos_token=True)) as (tokenizer, prepared):
        assert prepared("<|endoftext|>Go.").tokens == prepared("Go.").tokens
        assert prepared("").tokens == [tokenizer.bos]
        assert (prepared([7]).tokens, prepared([0, 0, 7]).tokens) == ([7], [0, 0, 7])


@pytest.mark.parametrize("form", [str, chat])
@pytest.mark.parametrize("bos", [False, True])
def test_a_byte_with_no_token_is_named(gappy, form, bos):
    metadata, own = gappy
    with preparing(changed(metadata, add_bos_token=bos)) as (_, prepared):
        lossy = prepared(form("a\x04b"))
        assert lossy.tokens[bos:] == own.encode("a\x04b").ids == own.encode("ab").ids
        assert "0x04" in lossy.warnings[0] and "0xF3" not in lossy.warnings[0]
        assert "0x04, 0xF3" in prepared(form("\U000e0067\x04")).warnings[0]
        assert not prepared(form("a\x05Ąób")).warnings
        with pytest.raises(MoeboxError, match=r"no token for .*0x04"):
            prepared(form("\x04\x04"))


def test_sentencepiece_warns_exactly_where_text_does_not_come_back(pieces):
    with preparing(pieces) as (tokenizer, prepared):
        for code in (*range(0x180), 0x200B, 0x2047, 0x2581, 0x3000, 0xFB01, 0xFEFF, 0xFFFD, 0x10FFFF):
            ready = prepared(text := f"a{chr(code)}b")
            assert bool(ready.warnings) == (text_of(tokenizer, ready) != f" {text}"), hex(code)
        assert "U+2581" in prepared("\u2581").warnings[0]


# Like Gemma 4's first templates, it takes some of a tool's parameters for keywords of the schema.
FORGETFUL = """
{%- macro show(schema) -%}
  {%- set standard_keys = ['description', 'type', 'properties', 'required', 'nullable'] -%}
  {%- for key, value in schema.get('properties', {}) | dictsort if key not in standard_keys -%}
    {{ key }}{{ '!' if key in schema.required }}({{ show(value.get('items', value)) }})
  {%- endfor -%}
{%- endmacro -%}
{%- for tool in tools %}{{ tool.function.description }}{{ show(tool.function.parameters) }}{% endfor -%}
{#- <|tool_call>call: <|"|> -#}
"""


@pytest.mark.parametrize("name", ["type", "description", "properties", "required", "nullable"])
def test_gemma_is_shown_a_parameter_that_is_named_like_a_keyword(tiny, name):
    inner = {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
    properties = {name: inner, f"{name}0": {"type": "array", "items": {"$ref": "#/$defs/inner"}}}
    tool = Tool("f", "", {"type": "object", "properties": properties, "$defs": {"inner": inner}})
    with preparing(tiny, FORGETFUL) as (tokenizer, prepared):
        assert text_of(tokenizer, prepared(chat(tools=(tool,)))) == f"{name}({name}!()){name}0({name}!())"


TWO_ROLES = "{% for m in messages if m.role in ('user', 'assistant') %}[{{ m.role }}:{{ m.content }}]{% endfor %}"


def test_a_system_prompt_that_the_template_would_drop_opens_the_users_turn(tiny):
    system = {"role": "system", "content": "Be brief."}
    with preparing(tiny, TWO_ROLES) as (tokenizer, prepared):
        assert text_of(tokenizer, prepared(Chat([system, *chat().messages]))) == "[user:Be brief.\n\nGo.]"
        assert text_of(tokenizer, prepared(Chat([system]))) == "[user:Be brief.]"


def test_results_that_the_template_drops_are_named(tiny):
    called = {"role": "assistant", "content": "", "tool_calls": [call_turn("1", "f", {})]}
    history = Chat([*chat().messages, called, {"role": "tool", "content": "7", "tool_call_id": "1"}])
    with preparing(tiny, TWO_ROLES) as (_, prepared):
        assert "results of tools" in prepared(history).warnings[0]
        assert not prepared(chat()).warnings
    with preparing(tiny, "{{ messages }}") as (_, prepared):
        assert not prepared(history).warnings
