"""What a schema may cost, and the parts that are taken from it."""

import json
import subprocess

import pytest

from engine.errors import MoeboxError
from engine.modelfile.model import open_model
from engine.server.generation.prompts import Prepared, enforced
from engine.text import grammar
from engine.text.dialect import Chat
from engine.text.grammar import MAX_GRAMMAR_CHARS, MAX_SYMBOLS, Grammars
from engine.text.replies import gemma, qwen_xml
from engine.text.replies.constraint import reply_grammar
from engine.text.replies.flatten import flattened
from engine.text.replies.format import Tool
from engine.text.replies.parser import Expected
from engine.text.schemas import MAX_PROPERTIES, standalone
from engine.text.tokenizer import Tokenizer
from tests.support.models import tiny_gguf

DEFINED = {"a/b": {"items": {"$ref": "#/$defs/b"}}, "b": {"anyOf": [{"$ref": "#/$defs/b"}]}, "c": {"$anchor": "c"}}


@pytest.mark.parametrize(
    ("schema", "count"), [({"type": "integer"}, 0), ({"$ref": "#/$defs/a~1b"}, 2), ({"$ref": "#c"}, 1)]
)
def test_a_part_of_a_schema_takes_the_definitions_that_it_needs(schema, count):
    assert len(standalone(schema, {"$defs": DEFINED}).get("$defs", {})) == count


def test_unions_that_multiply_are_refused_and_still_shown():
    parameters = {"properties": {"a": {"allOf": [{"anyOf": [{"minimum": 1}, {"maximum": 9}]}] * 40}}}
    grammars = Grammars(Tokenizer(open_model(tiny_gguf("llama")).metadata))
    tool = Tool("f", "", parameters)
    expected = Expected(calls=qwen_xml.FORMAT, tools={"f": tool})
    prepared = Prepared([], b"", expected, {}, reply_grammar(expected, {}, [tool], None))
    with pytest.raises(MoeboxError, match="limit of 100,000 steps"):
        enforced(Chat([], (tool,), required=(tool,)), prepared, grammars.lark)
    assert list(flattened(parameters)["properties"]) == ["a"]


def test_one_definition_that_every_argument_repeats_counts_each_time():
    large = {"const": ["a" * (MAX_GRAMMAR_CHARS // 4)]}
    parameters = {"properties": {f"p{n}": {"$ref": "#/$defs/a"} for n in range(999)}, "$defs": {"a": large}}
    with pytest.raises(MoeboxError, match="the limit is 4,194,304"):
        forced(qwen_xml.FORMAT, parameters)


def forced(calls, parameters):
    tool = Tool("f", "", parameters)
    return reply_grammar(Expected(calls=calls, tools={"f": tool}), {}, [tool], None)


@pytest.mark.parametrize(
    ("words", "other"), [(["a" * 100_000], {"const": "b"}), ([""] * 100_000, {"type": "string"})], ids=["long", "many"]
)
def test_words_that_every_argument_refers_to_count_each_time(words, other):
    properties = {f"p{n}": {"anyOf": [{"$ref": "#/a"}, other]} for n in range(50)}
    with pytest.raises(MoeboxError, match="the limit is 4,194,304"):
        forced(qwen_xml.FORMAT, {"properties": properties, "a": {"enum": words}})


@pytest.mark.parametrize("calls", [qwen_xml.FORMAT, gemma.FORMAT])
def test_the_limit_on_properties_holds_where_arguments_are_not_json(calls):
    properties = {f"p{n}": {"type": "string"} for n in range(MAX_PROPERTIES + 1)}
    with pytest.raises(MoeboxError, match="the limit is 1,000"):
        forced(calls, {"type": "object", "properties": properties})


def test_references_that_are_written_out_cannot_multiply_a_schema():
    schema = {"properties": {f"p{n}": {"$ref": "#/a"} for n in range(250)}, "a": {"description": "a" * 100_000}}
    assert 10 < len(json.dumps(flattened(schema))) / len(json.dumps(schema)) < 40


def test_patterns_that_take_too_long_are_refused_and_quick_ones_are_tried_once(monkeypatch):
    grammars = Grammars(Tokenizer(open_model(tiny_gguf("llama")).metadata))
    quick = reply_grammar(Expected(), {}, (), {"type": "string", "pattern": "^a+$"})
    endless = {"patternProperties": {f"^a{n}x.*$": {"type": "integer"} for n in range(MAX_PROPERTIES)}}
    grammars.lark(quick)
    monkeypatch.setattr(grammar, "MAX_PATTERN_SECONDS", 0.1)
    with pytest.raises(MoeboxError, match=r"longer than the limit of 0\.1 seconds"):
        grammars.lark(reply_grammar(Expected(), {}, (), endless))
    monkeypatch.delattr(subprocess, "Popen")
    assert grammars.lark(quick).allowed().any()


@pytest.mark.slow
def test_a_grammar_of_too_many_symbols_is_explained():
    objects = {f"o{n}": {"properties": {f"p{n}_{each}": {} for each in range(20)}} for n in range(900)}
    grammars = Grammars(Tokenizer(open_model(tiny_gguf("llama")).metadata))
    with pytest.raises(MoeboxError, match=f"limit of {MAX_SYMBOLS:,} symbols"):
        grammars.lark(reply_grammar(Expected(), {}, (), {"properties": objects}))
