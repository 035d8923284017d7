"""A reply in OpenAI's responses: a run of output items."""

import itertools

from engine.server.errors import ApiError, error_event
from engine.server.protocols.responses_request import ResponsesBody
from engine.server.protocols.responses_tools import Custom, Offer
from engine.server.protocols.writer import Writer, arguments_text, logprob, named_event, new_id
from engine.server.query import End, Event
from engine.server.reply import Reply
from engine.text.replies.pieces import Call, Json, Reasoning, Text

_PART_TYPES = {Text: "output_text", Reasoning: "reasoning_text"}


class ResponsesWriter(Writer[ResponsesBody]):
    reads = ResponsesBody
    id_prefix = "resp_"

    def __init__(self, body: ResponsesBody, reply: Reply, model: str) -> None:
        super().__init__(body, reply, model)
        self._offers = {each.tool.name: each for each in body.offered if isinstance(each, Offer)}
        self._sequence = itertools.count()
        self._output: list[Json] = []  # the last one may be under way
        self._part: Json = {}  # of the item under way, if that is text or reasoning
        self._texts: list[str] = []

    def whole(self, choices: list[list[Event]]) -> Json:
        for event in (*choices[0], Event(0, self.reply.ends[0])):
            self.event(event)
        return self._ended()

    def opening(self) -> str:
        return self._frame("created", response=self._response("in_progress")) + self.keep_alive()

    def keep_alive(self) -> str:
        """An event and not a comment, which Codex would not count as a sign of life.

        OpenAI's JavaScript SDK takes it in place of all that it has gathered, so it must hold the output so far.
        """
        output = [*self._output[:-1], self._output[-1] | {"content": [self._written()]}] if self._part else self._output
        return self._frame("in_progress", response=self._response("in_progress") | {"output": output, "tools": []})

    def event(self, event: Event) -> str:
        piece = event.piece
        if isinstance(piece, End):
            return self._end_part("incomplete" if piece.reason == "length" else "completed")
        if isinstance(piece, Call):
            return self._end_part() + self._call(piece)
        kind = _PART_TYPES[type(piece)]
        frames = "" if self._part.get("type") == kind else self._end_part() + self._start_part(kind)
        self._texts.append(piece.text)
        fields: Json = {"delta": piece.text}
        if isinstance(piece, Text):
            fields["logprobs"] = list(map(logprob, event.scores))
            self._part["logprobs"] += fields["logprobs"]
        return frames + self._about_item(f"{kind}.delta", content_index=0, **fields)

    def closing(self) -> str:
        response = self._ended()
        return self._frame(response["status"], response=response)

    def failure(self, path: str, error: ApiError) -> bytes:
        failed = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        return error_event(path, error, next(self._sequence)) + self._frame("failed", response=failed).encode()

    def _start_part(self, kind: str) -> str:
        if kind == "output_text":
            item = {"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}
            self._part = {"type": kind, "text": "", "annotations": [], "logprobs": []}
        else:
            item = {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}
            self._part = {"type": kind, "text": ""}
        return self._add_item(item) + self._about_item("content_part.added", content_index=0, part=self._part)

    def _written(self) -> Json:
        return self._part | {"text": "".join(self._texts)}

    def _end_part(self, status: str = "completed") -> str:
        if not self._part:
            return ""
        part = self._written()
        self._part, self._texts = {}, []
        whole = {key: part[key] for key in ("text", "logprobs") if key in part}
        return (
            self._about_item(f"{part['type']}.done", content_index=0, **whole)
            + self._about_item("content_part.done", content_index=0, part=part)
            + self._end_item(content=[part], status=status)
        )

    def _call(self, call: Call) -> str:
        offer = self._offers[call.name]
        item: Json = {"call_id": new_id("call_"), "name": offer.declared.name}
        item |= {"namespace": offer.namespace} if offer.namespace else {}
        kind, key, text = "function_call", "arguments", arguments_text(call)
        if isinstance(offer.declared, Custom):
            given = call.arguments.get("input")
            kind, key, text = "custom_tool_call", "input", given if isinstance(given, str) else text
        return (
            self._add_item({"id": new_id("fc_"), "type": kind, **item, key: ""})
            + self._about_item(f"{kind}_{key}.delta", delta=text)
            + self._about_item(f"{kind}_{key}.done", name=item["name"], **{key: text})
            + self._end_item(**{key: text}, status="completed")
        )

    def _add_item(self, item: Json) -> str:
        self._output.append(item | {"status": "in_progress"})
        return self._frame("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _end_item(self, **fields: object) -> str:
        self._output[-1] |= fields
        return self._frame("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _about_item(self, event: str, **fields: object) -> str:
        return self._frame(event, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _frame(self, event: str, **fields: object) -> str:
        return named_event(f"response.{event}", sequence_number=next(self._sequence), **fields)

    def _response(self, status: str) -> Json:
        choice = self.body.tool_choice
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output,
            "parallel_tool_calls": self.body.parallel_tool_calls,
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
            "tools": [offer.echo() for offer in self._offers.values()],
            "store": False,
        }

    def _ended(self) -> Json:
        end = self.reply.ends[0]
        prompt, completion = end.outcome.prompt_tokens, end.outcome.completion_tokens
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": end.outcome.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
            "total_tokens": prompt + completion,
        }
        return (
            self._response("incomplete" if end.reason == "length" else "completed") | {"usage": usage} | self.extras()
        )
