"""The inputs that `benchmarks.limits` times: each at any size, and each just past its limit."""

import json
import struct
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGUFWriter

from appliance.config.file import read_config
from engine.graph.graph import Graph
from engine.modelfile.header import MAX_TENSORS
from engine.modelfile.model import open_model
from engine.planner.rule_file import MAX_RULES, parse_rules
from engine.planner.rules import placements
from engine.scheduler.pages import PagePool
from engine.scheduler.prefixes import Lease, PrefixIndex
from engine.server.generation.choice import Choice
from engine.server.generation.prompts import Prepared, prepare
from engine.server.generation.query import Query
from engine.server.generation.reply import Reply
from engine.server.http.limits import MAX_HEADERS, MAX_JSON_PARTS
from engine.server.loading import Loaded
from engine.server.protocols.chat_request import ChatBody
from engine.server.protocols.fields import MAX_MESSAGES, MAX_STOPS, MAX_TOOLS
from engine.server.protocols.messages_request import MessagesBody
from engine.server.protocols.responses_request import ResponsesBody
from engine.server.spec import MAX_BODY_BYTES
from engine.settings import MAX_YAML_CHARS
from engine.text.grammar import MAX_GRAMMAR_CHARS
from engine.text.json_text import MAX_NESTING
from engine.text.replies import gemma, hermes, parser_for, qwen_xml
from engine.text.replies.constraint import reply_grammar
from engine.text.replies.format import THINK, CallFormat, Tool
from engine.text.replies.parser import Expected
from engine.text.replies.pieces import Json
from engine.text.schemas import MAX_PROPERTIES, MAX_SCHEMA_DEPTH
from engine.yaml_file import MAX_DEPTH, read_yaml_text

Work = Callable[[], object]

LINE = 'if path.exists(): print("found", path)  # and <b>then</b> go on\n'
HELLO = [{"role": "user", "content": "Hello"}]
CALLS = {
    "JSON": (hermes.FORMAT, '<tool_call>{"name": "tool_0", "arguments": {"text": "%s"}}</tool_call>'),
    "tags": (qwen_xml.FORMAT, "<tool_call><function=tool_0><parameter=text>%s</parameter></function></tool_call>"),
    "Gemma's": (gemma.FORMAT, '<|tool_call>call:tool_0{text:<|"|>%s<|"|>}<tool_call|>'),
}


def text(characters: int, line: str = LINE) -> str:
    return (line * (characters // len(line) + 1))[:characters]


def schema(properties: int, prefix: str = "p") -> Json:
    named = {f"{prefix}{n}": {"type": "integer" if n % 2 else "string", "description": LINE} for n in range(properties)}
    return {"type": "object", "properties": named, "required": [f"{prefix}0"]}


def tools(count: int) -> list[Tool]:
    return [Tool(f"tool_{n}", text(400), schema(6, f"t{n}_")) for n in range(count)]


def functions(count: int) -> list[Json]:
    return [{"function": vars(tool)} for tool in tools(count)]


def enforced(shape: Json) -> Json:
    return {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": shape}}}


def nested(levels: int) -> Json:
    return json.loads('{"items":' * levels + "true" + "}" * levels)  # type: ignore[no-any-return]


def rules(count: int, pattern: str = r"^model\.layers\.%d\.mlp$") -> str:
    kwargs = {"generate_device": "cuda:0"}
    return json.dumps([{"match": {"name": pattern % n}, "replace": {"kwargs": kwargs}} for n in range(count)], indent=1)


def session(protocol: type[ChatBody | ResponsesBody | MessagesBody], calls: int) -> Json:
    """An agent's calls, each with a result of 1,000 characters."""
    turns: list[Json] = [*HELLO]
    for call, result in ((str(n), text(1000)) for n in range(calls)):
        function = {"name": "tool_0", "arguments": '{"t0_0": "a.py"}'}
        if protocol is ChatBody:
            turns.append({"role": "assistant", "tool_calls": [{"id": call, "function": function}]})
            turns.append({"role": "tool", "tool_call_id": call, "content": result})
        elif protocol is ResponsesBody:
            turns.append({"type": "function_call", "call_id": call, **function})
            turns.append({"type": "function_call_output", "call_id": call, "output": result})
        else:
            used = {"type": "tool_use", "id": call, "name": "tool_0", "input": {"t0_0": "a.py"}}
            answered = {"type": "tool_result", "tool_use_id": call, "content": result}
            turns += [{"role": "assistant", "content": [used]}, {"role": "user", "content": [answered]}]
    if protocol is ResponsesBody:
        return {"input": turns}
    return {"messages": turns, "max_tokens": 1}


def growing(loaded: Loaded, graph: Graph, folder: Path) -> Iterator[tuple[str, int, str, Callable[[int], Work]]]:
    """A name, the usual size with its unit, and what prepares the work at any size."""

    def request(fields: Json, protocol: type[ChatBody | ResponsesBody | MessagesBody] = ChatBody) -> Work:
        body = json.dumps(fields).encode()

        def work() -> None:
            prompt = protocol.parse(body).query().prompt
            with loaded.dialects.borrowed() as dialect:
                grammar = prepare(prompt, loaded.tokenizer, dialect, loaded.quoting, 1 << 24).grammar
            if grammar:
                loaded.grammars.lark(grammar)

        return work

    def said(content: str) -> Work:
        return request({"messages": [{"role": "user", "content": content}]})

    def bound(calls: CallFormat, offered: list[Tool]) -> Work:
        expected = Expected(calls=calls, tools={tool.name: tool for tool in offered})
        return lambda: loaded.grammars.lark(reply_grammar(expected, {}, offered, None) or "")

    def referring(count: int) -> Work:
        shape = {"properties": {f"p{n}": {"$ref": f"#/$defs/d{n}"} for n in range(count)}}
        return bound(qwen_xml.FORMAT, [Tool("f", "", shape | {"$defs": {f"d{n}": schema(3) for n in range(count)}})])

    def reply(count: int, stops: int) -> Work:
        tokens = loaded.tokenizer.encode(text(8 * count), add_special=False)[:count]
        query = Query("", stops=[f"\nif path {n}" for n in range(stops)], stream=True)

        def work() -> None:
            prepared = Prepared([0], b"", Expected(THINK))
            choice = Choice(0, Reply(query, 1, lambda: False), prepared, loaded.tokenizer)
            for token in tokens:
                choice.hear(token)

        return work

    yield "A message", 100_000, "characters", lambda n: said(text(n))
    yield "A message of control tokens' text", 10_000, "characters", lambda n: said(text(n, "<|im_end|>"))
    yield "A run of spaces", 10_000, "characters", lambda n: said(" " * n + ".")
    for name, protocol in (("chat", ChatBody), ("responses", ResponsesBody), ("messages", MessagesBody)):
        yield f"A session, as {name}", 100, "calls", lambda n, kind=protocol: request(session(kind, n), kind)  # type: ignore[misc]
    yield "Tools", 100, "tools", lambda n: request({"messages": HELLO, "tools": functions(n)})
    for name, (calls, _) in CALLS.items():
        yield f"A forced call, in {name} form", 50, "tools", lambda n, form=calls: bound(form, tools(n))  # type: ignore[misc]
    yield "A forced call with definitions", 20, "references", referring
    yield "A schema's properties", 20, "properties", lambda n: request(enforced(schema(n)))
    yield "A schema's depth", 9, "levels", lambda n: request(enforced(nested(n)))
    yield "A schema's enum", 500, "values", lambda n: request(enforced({"enum": [f"v{7919 * v}" for v in range(n)]}))
    yield "A reply's text", 2000, "tokens", partial(reply, stops=4)
    yield "Stop strings, over 2,000 tokens", 25, "strings", partial(reply, 2000)
    for name, (calls, form) in CALLS.items():
        yield f"A reply's call, in {name} form", 20_000, "characters", partial(_call, calls, form)
    yield "The prefix index", 30_000, "tokens", _prefixes
    yield "A rule file", 20, "rules", lambda n: _applied(rules(n), graph)
    yield "A config file", 20, "models", partial(_config, folder)
    yield "A GGUF header", 800, "tensors, and 100 strings for each", partial(_header, folder)


def _call(calls: CallFormat, form: str, characters: int) -> Work:
    written = form % text(characters, f"print(1) {calls.closer} ")
    expected = Expected(THINK, calls=calls, tools={tool.name: tool for tool in tools(1)})

    def work() -> None:
        parser = parser_for(expected, (), lambda _: None)
        assert parser
        for start in range(0, len(written), 4):
            parser.push(written[start : start + 4])
        parser.finish()

    return work


def _prefixes(count: int) -> Work:
    def work() -> None:
        pages, tokens = PagePool(count // 32), list(range(count))
        index, lease = PrefixIndex(pages, 32, lambda _: None), Lease(pages.take(count // 32))
        index.publish(lease, tokens, count)
        index.release(lease)
        index.evict(len(index.match(tokens)))

    return work


def _applied(source: str, graph: Graph) -> Work:
    """Each round has a text of its own, since outcomes are cached."""
    texts = (source + "\n" * n for n in range(1000))
    return lambda: placements(next(texts), graph)


def _config(folder: Path, count: int) -> Work:
    models = [{"name": f"m{n}", "source": f"org/m{n}:Q4_K_M", "settings": {"context": 8192}} for n in range(count)]
    (folder / "moebox.yaml").write_text(json.dumps({"models": models}))
    return partial(read_config, folder / "moebox.yaml")


def _header(folder: Path, tensors: int) -> Work:
    writer = GGUFWriter(folder / "model.gguf", "llama")
    writer.add_token_list([f"w{index}" for index in range(100 * tensors)])
    for index in range(tensors):
        writer.add_tensor(f"blk.{index}.attn_norm.weight", np.zeros(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return lambda: open_model(folder / "model.gguf").metadata.strings("tokenizer.ggml.tokens")


def bad_requests() -> Iterator[tuple[str, bytes, dict[str, str], str]]:
    """A name, a body, headers, and words of the refusal."""
    yield "Too many headers", b"{}", {f"h{n}": "v" for n in range(MAX_HEADERS)}, "headers"
    bodies: list[tuple[str, Json, str]] = [
        ("Too large a body", {"user": " " * MAX_BODY_BYTES}, "larger than the limit"),
        ("Too many parts of JSON", {"user": [[]] * (10 * MAX_JSON_PARTS // 2)}, "objects, lists and keys"),
        ("JSON that nests too deep", {"user": nested(MAX_NESTING)}, "nests deeper"),
        ("Too many messages", {"messages": HELLO * (MAX_MESSAGES + 1)}, "entries"),
        ("Too many tools", {"tools": functions(MAX_TOOLS + 1)}, "entries"),
        ("Too many stop strings", {"stop": ["a"] * (MAX_STOPS + 1)}, "entries"),
        ("Too deep a schema", enforced(nested(MAX_SCHEMA_DEPTH + 1)), "nest no deeper"),
        ("Too many properties", enforced(schema(MAX_PROPERTIES + 1)), "properties"),
        ("Too long a schema", enforced({"description": text(MAX_GRAMMAR_CHARS)}), "characters"),
        ("A prompt of 12 million characters", {"messages": [HELLO[0] | {"content": text(12_000_000)}]}, "context"),
    ]
    for name, fields, words in bodies:
        yield name, json.dumps({"messages": HELLO} | fields).encode(), {}, words


def bad_files(graph: Graph, folder: Path) -> Iterator[tuple[str, Work, str]]:
    (folder / "large.yaml").write_text("#" * (MAX_YAML_CHARS + 1))
    yield "Too large a YAML file", partial(read_yaml_text, folder / "large.yaml"), "larger than"
    yield "YAML that nests too deep", partial(parse_rules, "[" * (MAX_DEPTH + 1)), "nests over"
    merges = "".join(f"&m{n + 1} {{<<: [{f'*m{n},' * 9}]}}, " for n in range(12))
    laughs = f"- match: {{<<: [&m0 {{name: a}}, {merges}]}}"
    yield "Aliases that multiply", partial(parse_rules, laughs), "with its aliases"
    yield "Too many rules", partial(parse_rules, rules(MAX_RULES + 1)), "rules"
    yield "A pattern that never ends", _applied(rules(1, r"^(.|..?|(.))*(.?.?)*\1\2\3[!?]%d"), graph), "takes over"
    head = b"GGUF" + struct.pack("<IQQ", 3, MAX_TENSORS + 1, 0)
    (folder / "many.gguf").write_bytes(head + bytes(32 * (MAX_TENSORS + 1)))
    yield "Too many tensors", partial(open_model, folder / "many.gguf"), "tensors"
