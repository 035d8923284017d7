"""A request at each limit is taken, and one past it is refused, by the daemon and by `moebox serve` alike."""

import contextlib
import json
import socket
from http.client import HTTPResponse

import pytest

from appliance.web.control.logs import MAX_FOLLOWERS
from engine.modelfile.model import open_model
from engine.server.http.limits import MAX_HEADERS, MAX_JSON_PARTS, MAX_LINE_BYTES
from engine.server.protocols import choices, fields
from engine.server.spec import MAX_BODY_BYTES
from engine.text.json_text import MAX_NESTING
from engine.text.schemas import MAX_PROPERTIES, MAX_SCHEMA_DEPTH
from engine.text.tokenizer import Tokenizer
from tests.support.daemon import running_daemon, wait_for
from tests.support.models import tiny_gguf
from tests.support.replies import HERMES
from tests.support.scripted import CHAT, HELLO, error_of, started
from tests.support.serving import spell

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
DAEMON = pytest.param("daemon", marks=pytest.mark.slow)
ASKED = {"model": "tiny", "messages": HELLO, "max_tokens": 1}


@pytest.fixture(scope="module", params=[DAEMON, "serve"])
def http(request, tmp_path_factory):
    settings = {"chat_template": HERMES, "context": 256}
    if request.param == "serve":
        with started(**settings) as server:
            yield server.http
        return
    with running_daemon(tmp_path_factory.mktemp("home")) as daemon:
        http = daemon.http
        job = http.post("/api/v1/models", json={"source": str(tiny_gguf("llama")), "name": "tiny"}).json()
        wait_for(lambda: http.get(f"/api/v1/jobs/{job['id']}").json()["state"] == "done")
        http.put("/api/v1/models/tiny/settings", json=settings).raise_for_status()
        yield http


def nested(levels, key="items"):
    return json.loads(f'{{"{key}":' * levels + "true" + "}" * levels)


def enforced(schema):
    """The reply opens an object at once, where the grammar is widest. Left to chance, it seldom would."""
    [brace] = spell(Tokenizer(open_model(tiny_gguf("llama")).metadata), "{")
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}, "logit_bias": {brace: 100}}


def names(count):
    return [{"name": f"f{n}"} for n in range(count)]


def padded(size):
    empty = len(json.dumps(ASKED | {"user": ""}))
    return {"user": " " * (size - empty)}


def in_namespaces(count):
    spaces = [{"type": "namespace", "name": "a", "tools": names(600)}]
    more = [{"type": "additional_tools", "tools": names(count - 600)}]
    return {"messages": None, "max_tokens": None, "tools": spaces, "input": [*more, *HELLO]}


# The route, the limit, the fields at any size, and the status and the words of the refusal.
LIMITS = {
    "body": (CHAT, MAX_BODY_BYTES, padded, 413, "16.0 MiB"),
    "parts": (MESSAGES, MAX_JSON_PARTS, lambda n: {"user": [[]] * (n - 10)}, 413, "500,000"),
    "nesting": (CHAT, MAX_NESTING, lambda n: {"user": nested(n - 1)}, 400, "200 levels"),
    "messages": (CHAT, fields.MAX_MESSAGES, lambda n: {"messages": HELLO * n}, 400, "limit is 16,384"),
    "Anthropic's messages": (MESSAGES, fields.MAX_MESSAGES, lambda n: {"messages": HELLO * n}, 400, "limit is 16,384"),
    "items": (
        RESPONSES,
        fields.MAX_MESSAGES,
        lambda n: {"input": HELLO * n, "messages": None, "max_tokens": None},
        400,
        "16,384",
    ),
    "tools": (CHAT, fields.MAX_TOOLS, lambda n: {"tools": [{"function": f} for f in names(n)]}, 400, "limit is 1,024"),
    "tools in namespaces": (RESPONSES, fields.MAX_TOOLS, in_namespaces, 400, "limit is 1,024"),
    "name": (CHAT, fields.MAX_NAME_CHARS, lambda n: {"tools": [{"function": {"name": "f" * n}}]}, 400, "256"),
    "stops": (MESSAGES, fields.MAX_STOPS, lambda n: {"stop_sequences": ["a"] * n}, 400, "limit is 256"),
    "stop": (CHAT, fields.MAX_STOP_CHARS, lambda n: {"stop": "a" * n}, 400, "256"),
    "choices": (CHAT, choices.MAX_CHOICES, lambda n: {"n": n}, 400, "16"),
    "biases": (CHAT, choices.MAX_BIASES, lambda n: {"logit_bias": dict.fromkeys(range(n), 0)}, 400, "4,096"),
    "alternatives": (CHAT, fields.MAX_ALTERNATIVES, lambda n: {"logprobs": True, "top_logprobs": n}, 400, "20"),
    "schema depth": (CHAT, MAX_SCHEMA_DEPTH, lambda n: enforced(nested(n)), 400, "100 levels"),
    "a tool's depth": (
        MESSAGES,
        MAX_SCHEMA_DEPTH,
        lambda n: {"tools": [{"name": "f", "input_schema": nested(n)}]},
        400,
        "100 levels",
    ),
    "properties": (
        CHAT,
        MAX_PROPERTIES,
        lambda n: enforced({"properties": {f"p{each}": {} for each in range(n)}}),
        400,
        "limit is 1,000",
    ),
}


def message_of(response, path, status):
    """In the form of the route's protocol."""
    if path != MESSAGES:
        return error_of(response, status)["message"]
    assert (response.status_code, response.json()["type"]) == (status, "error"), response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize("name", LIMITS)
def test_at_a_limit_and_past_it(http, name):
    path, limit, fields_of, status, words = LIMITS[name]
    at, past = (http.post(path, content=json.dumps(ASKED | fields_of(size))) for size in (limit, limit + 1))
    # Only then does it meet the tiny model's own bounds.
    assert at.is_success or "context length is 256 tokens" in at.text or "use tokens below 512" in at.text, at.text
    assert words in message_of(past, path, status)


def widest_objects(branches):
    """Objects that all stay possible for as long as none has a key."""
    return [
        {"type": "object", "properties": {f"p{branch}_{n}": {} for n in range(MAX_PROPERTIES)}} for branch in branches
    ]


def test_a_reply_enters_the_widest_object(http):
    response = http.post(CHAT, json=ASKED | enforced(widest_objects("a")[0]) | {"max_tokens": 4})
    assert response.json()["choices"][0]["message"]["content"].startswith("{"), response.text


def test_a_schema_that_proves_too_wide_in_mid_reply_is_the_requests_fault(http):
    asked = ASKED | enforced({"anyOf": widest_objects("abcdef")})
    error = error_of(http.post(CHAT, json=asked), 400)
    assert error["code"] == "invalid_schema" and "limit of 20,000 readings" in error["message"]
    events = http.post(CHAT, json=asked | {"stream": True}).text.removesuffix("data: [DONE]\n\n")
    assert "limit of 20,000 readings" in events.split("data: ")[-1]


def exchange(http, path, *headers):
    """The status and the body of the answer to a bare head. It has two headers more than it is given."""
    key = http.headers.get("Authorization", "Bearer none")
    head = "\r\n".join([f"POST {path} HTTP/1.1", "Host: localhost", f"Authorization: {key}", *headers, "", ""])
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as client:
        client.sendall(head.encode())
        with contextlib.closing(HTTPResponse(client)) as response:
            response.begin()
            return response.status, json.load(response)


@pytest.mark.parametrize(
    ("limit", "head", "status"),
    [
        (MAX_LINE_BYTES, lambda n: [f"{MESSAGES}?".ljust(n - len("POST  HTTP/1.1"), "a")], 414),
        (MAX_LINE_BYTES, lambda n: [MESSAGES, "Cookie: ".ljust(n - 2, "a")], 431),
        (MAX_HEADERS, lambda n: [MESSAGES, *["X-Same: a"] * (n - 2)], 431),
    ],
    ids=["line", "header", "headers"],
)
def test_a_head_at_a_limit_and_past_it(http, limit, head, status):
    assert "not a JSON object" in exchange(http, *head(limit))[1]["error"]["message"]
    refused, body = exchange(http, *head(limit + 1))
    assert refused == status and str(limit) in body["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_huge_body_is_refused_before_it_is_sent(http, path):
    status, body = exchange(http, path, f"Content-Length: {1 << 40}")
    assert (status, body["error"]["code" if path == CHAT else "type"]) == (413, "request_too_large")


def test_a_head_that_is_not_http_is_explained_and_not_quoted(http):
    status, body = exchange(http, CHAT, "x-api-key secret")
    assert (status, body["error"]["code"]) == (400, "invalid_http") and "secret" not in str(body)


def test_brackets_in_text_are_not_parts_of_json(http):
    assert http.post(CHAT, json=ASKED | {"user": '\\"{[:' * MAX_JSON_PARTS}).is_success


def test_a_long_chain_of_references_does_not_end_the_model(http):
    chain = {str(n): json.loads('{"items":' * 40 + f'{{"$ref": "#/$defs/{n + 1}"}}' + "}" * 40) for n in range(100)}
    assert http.post(CHAT, json=ASKED | enforced({"$ref": "#/$defs/0", "$defs": chain | {"100": {}}})).is_success


@pytest.mark.parametrize("http", [DAEMON], indirect=True)
def test_a_request_by_an_alias_does_not_grow_on_its_way(http):
    http.put("/api/v1/models/tiny/policy", json={"aliases": ["small"]}).raise_for_status()
    assert http.post(CHAT, json=ASKED | {"model": "small", "user": "好" * (MAX_BODY_BYTES // 4)}).is_success


def test_the_control_api_bounds_its_json_too(fake_daemon):
    for body, status, words in (({"a": [[]] * MAX_JSON_PARTS}, 413, "500,000"), (nested(MAX_NESTING + 1), 400, "200")):
        response = fake_daemon.http.patch("/api/v1/settings", json=body)
        assert response.status_code == status and words in response.json()["detail"]


def test_only_so_many_logs_are_followed(fake_daemon):
    http, path = fake_daemon.http, "/api/v1/logs?follow=true"

    def status():
        with http.stream("GET", path) as response:
            return response.status_code

    def follow():
        response = followers.enter_context(http.stream("GET", path))
        return response.is_success

    with contextlib.ExitStack() as followers:
        for _ in range(MAX_FOLLOWERS):
            wait_for(follow)  # an earlier test's may still be leaving
        assert status() == 429 and http.get("/health").is_success
    wait_for(lambda: status() == 200)
