"""Rewrites a conversation's messages into the forms that templates take."""

import itertools
from collections.abc import Callable

from engine.text.replies.pieces import Json

RESULT = "<tool_response>", "</tool_response>"  # by which Qwen's templates tell a result from the user's words


def exchanges_of(messages: list[Json]) -> list[tuple[Json, list[Json]]]:
    """Each message, with the results that follow it in the order of its calls."""
    exchanges: list[tuple[Json, list[Json]]] = []
    for message in messages:
        if message["role"] == "tool" and exchanges:
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    for message, results in exchanges:
        places = {call["id"]: place for place, call in enumerate(message.get("tool_calls", ()))}
        results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(places)))
    return exchanges


def in_call_order(messages: list[Json]) -> list[Json]:
    """Clients send results as they finish, and most templates print no id, so only its place says whose one is."""
    return [each for message, results in exchanges_of(messages) for each in (message, *results)]


def one_call_a_turn(messages: list[Json]) -> list[Json]:
    """For templates that take one call in a turn: each call is followed by its own result."""
    turns: list[Json] = []
    for message, results in exchanges_of(messages):
        calls = message.get("tool_calls", [])
        further = ({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:])
        said = [message | {"tool_calls": calls[:1]}, *further] if calls else [message]
        turns += filter(None, itertools.chain(*itertools.zip_longest(said, results)))
    return turns


def rename_calls(messages: list[Json], new_id: Callable[[str, int], str]) -> list[Json]:
    """Gives each call, and its result, an id made of its tool's name and the count of calls before it."""
    renamed: dict[str, str] = {}
    turns, counter = [], itertools.count()
    for message in messages:
        if calls := message.get("tool_calls"):
            ours = [call | {"id": new_id(call["function"]["name"], next(counter))} for call in calls]
            renamed |= {old["id"]: new["id"] for old, new in zip(calls, ours, strict=True)}
            message = message | {"tool_calls": ours}
        elif message.get("tool_call_id") in renamed:
            message = message | {"tool_call_id": renamed[message["tool_call_id"]]}
        turns.append(message)
    return turns


def extend_system(messages: list[Json], text: str) -> list[Json]:
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]


def without_orphans(messages: list[Json]) -> list[Json]:
    """A result that does not follow its call, as after a client has trimmed its history, becomes the user's words."""
    turns: list[Json] = []
    for message, results in exchanges_of([{"role": "system"}, *messages]):
        ids = {call["id"] for call in message.get("tool_calls", ())}
        turns.append(message)
        for each in results:  # the orphans are last
            turns.append(each if each.get("tool_call_id") in ids else {"role": "user", "content": each["content"]})
    return turns[1:]


def alternating(messages: list[Json]) -> list[Json]:
    """For templates that want the user to speak first, and then each side in turn. To them a call is no answer."""
    turns: list[Json] = []
    for role, group in itertools.groupby(without_orphans(messages), lambda message: message["role"]):
        if role == "user" and turns and (turns[-1]["role"] == "tool" or "tool_calls" in turns[-1]):
            turns.append({"role": "assistant", "content": ""})
        run = list(group)
        if role in ("user", "assistant") and not any("tool_calls" in message for message in run[:-1]):
            run = [run[-1] | {"content": "\n\n".join(message["content"] for message in run)}]
        turns += run
    start = turns[0]["role"] == "system"
    asks = any(turn["role"] == "user" and not turn["content"].startswith(RESULT[0]) for turn in turns[start:][:1])
    return turns if asks else [*turns[:start], {"role": "user", "content": ""}, *turns[start:]]


def system_as_user(messages: list[Json]) -> list[Json]:
    system, *rest = messages
    if not rest or rest[0]["role"] != "user":
        return [system | {"role": "user"}, *rest]
    return [rest[0] | {"content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]


def fold_system(messages: list[Json]) -> list[Json]:
    """Each system message but the first joins the turn before it, or after the model's own becomes the user's."""
    turns = [(messages[0], [messages[0]["content"]])]
    for message in messages[1:]:
        if message["role"] != "system":
            turns.append((message, [message["content"]]))
        elif turns[-1][0]["role"] == "assistant":
            turns.append((message | {"role": "user"}, [message["content"]]))
        else:
            turns[-1][1].append(message["content"])
    return [message | {"content": "\n\n".join(texts)} for message, texts in turns]
