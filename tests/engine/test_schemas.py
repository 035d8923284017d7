"""What a schema may cost, and the parts that are taken from it."""

import json

import pytest

from engine.errors import MoeboxError
from engine.modelfile.model import open_model
from engine.text.grammar import MAX_GRAMMAR_CHARS, MAX_SYMBOLS, Grammars
from engine.text.replies import qwen_xml
from engine.text.replies.constraint import reply_grammar
from engine.text.replies.format import Tool
from engine.text.replies.gemma_schema import flattened
from engine.text.replies.parser import Expected
from engine.text.schemas import standalone
from engine.text.tokenizer import Tokenizer
from tests.support.models import tiny_gguf

DEFINED = {"a/b": {"items": {"$ref": "#/$defs/b"}}, "b": {"anyOf": [{"$ref": "#/$defs/b"}]}, "c": {"$anchor": "c"}}


@pytest.mark.parametrize(
    ("schema", "needed"),
    [({"type": "integer"}, set()), ({"$ref": "#/$defs/a~1b"}, {"a/b", "b"}), ({"$ref": "#c"}, {"a/b", "b", "c"})],
)
def test_a_part_of_a_schema_takes_the_definitions_that_it_needs(schema, needed):
    assert standalone(schema, {"$defs": DEFINED}).get("$defs", {}) == {name: DEFINED[name] for name in needed}


def test_one_definition_that_every_argument_repeats_counts_each_time():
    large = {"type": "integer", "description": "a" * (MAX_GRAMMAR_CHARS // 4)}
    tool = Tool("f", "", {"properties": {f"p{n}": {"$ref": "#/$defs/a"} for n in range(999)}, "$defs": {"a": large}})
    with pytest.raises(MoeboxError, match="the limit is 4,194,304"):
        reply_grammar(Expected(calls=qwen_xml.FORMAT, tools={"f": tool}), {}, [tool], None)


def test_references_that_are_written_out_cannot_multiply_a_schema():
    schema = {"properties": {f"p{n}": {"$ref": "#/a"} for n in range(250)}, "a": {"description": "a" * 100_000}}
    assert 10 < len(json.dumps(flattened(schema))) / len(json.dumps(schema)) < 40


@pytest.mark.slow
def test_a_grammar_of_too_many_symbols_is_explained():
    objects = {f"o{n}": {"properties": {f"p{n}_{each}": {} for each in range(20)}} for n in range(900)}
    grammars = Grammars(Tokenizer(open_model(tiny_gguf("llama")).metadata))
    with pytest.raises(MoeboxError, match=f"limit of {MAX_SYMBOLS:,} symbols"):
        grammars.lark(reply_grammar(Expected(), {}, (), {"properties": objects}))
