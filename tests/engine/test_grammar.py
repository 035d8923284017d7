"""Whatever the logits, a constrained reply fits its grammar; and whatever fits is allowed."""

import json
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

from engine.errors import MoeboxError
from engine.modelfile.model import open_model
from engine.scheduler.generator import Generator
from engine.scheduler.request import Request
from engine.scheduler.sampler import Sampling
from engine.text.grammar import MAX_GRAMMAR_CHARS, Grammars, json_rule
from engine.text.tokenizer import Tokenizer
from tests.support.models import tiny_gguf
from tests.support.serving import planned, spell
from tests.support.vocabularies import convert_vocabulary, sentencepiece_model


class Place(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    name: str = Field(max_length=6)
    floor: int = Field(ge=-3, le=120)


class Trip(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    stops: list[Place] = Field(min_length=1, max_length=2)
    by: Literal["the user", "vélo", "火车"] | None
    paid: bool


@pytest.fixture(scope="module", params=["bpe", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    if request.param == "bpe":
        return Tokenizer(open_model(tiny_gguf("llama")).metadata)
    folder = tmp_path_factory.mktemp("vocabulary")
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    return Tokenizer(convert_vocabulary(folder, 720, bos=1))


class Noise:
    """A model with no opinions, and with more logits than tokens, as many have."""

    def __init__(self, size):
        self.size, self.random = size + 40, np.random.default_rng(0)

    def run(self, segments):
        return self.random.standard_normal((sum(each.outputs for each in segments), self.size), np.float32)


def replies(tokenizer, grammar, count=8):
    generator = Generator(Noise(tokenizer.size), planned(tiny_gguf("llama"), context=512)[2], tokenizer.end_tokens)
    jobs = [generator.submit(Request([5], None, Sampling(seed=n), constraint=grammar.copy())) for n in range(count)]
    while generator.step():
        pass
    assert {job.outcome.reason for job in jobs} == {"stop"}
    return [job.reply[:-1] for job in jobs]


def texts(tokenizer, grammar):
    return [b"".join(map(tokenizer.token_bytes, reply)).decode() for reply in replies(tokenizer, grammar)]


def json_grammar(tokenizer, schema):
    return Grammars(tokenizer).lark(f"start: {json_rule(schema)}")


def allowed(grammar):
    return set(np.unpackbits(grammar.allowed(), bitorder="little").nonzero()[0].tolist())


def test_noise_is_made_to_fit_a_schema(tokenizer):
    found = texts(tokenizer, json_grammar(tokenizer, Trip.model_json_schema()))
    assert len({Trip.model_validate_json(text).model_dump_json() for text in found}) > 4


def test_any_object_is_allowed_and_then_only_an_end(tokenizer):
    grammar = json_grammar(tokenizer, {"type": "object"})
    assert spell(tokenizer, "[")[0] not in allowed(grammar)
    for token in spell(tokenizer, json.dumps({"é": [1.5, None, {"b": 'a "😀"\n'}]}, ensure_ascii=False, indent=4)):
        assert not allowed(grammar) & tokenizer.end_tokens
        grammar.accept(token)
    assert allowed(grammar) == tokenizer.end_tokens


def test_white_space_cannot_go_on_for_ever(tokenizer):
    grammar = json_grammar(tokenizer, {"type": "object"})
    with pytest.raises(MoeboxError, match="cannot be enforced"):
        for token in spell(tokenizer, "{" + " " * 100):
            grammar.accept(token)


def test_lark_joins_text_control_tokens_and_json(tokenizer):
    grammar = Grammars(tokenizer).lark(f'start: "the user " <[1]> value\nvalue: {json_rule({"enum": [7]})}')
    [reply] = replies(tokenizer, grammar, 1)
    before, after = reply[: reply.index(1)], reply[reply.index(1) :]
    assert b"".join(map(tokenizer.token_bytes, before)) == b"the user "
    assert json.loads(b"".join(map(tokenizer.token_bytes, after))) == 7


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "Invalid type: text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-around"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"const": "\ud800"}, "cannot be enforced"),
        ({"const": float("nan")}, "cannot be written"),
        ({"description": "a" * MAX_GRAMMAR_CHARS}, "the limit is 4,194,304"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_reason(tokenizer, schema, cause):
    with pytest.raises(MoeboxError, match=cause):
        json_grammar(tokenizer, schema)
