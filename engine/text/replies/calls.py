"""Where a format's reader puts its calls. It decides when one has begun, and so can no longer be text."""

import re
from collections.abc import Callable, Mapping

from engine.text.json_text import read_json
from engine.text.replies.pieces import Arguments, Broken, Call, CallStart, Json, Piece
from engine.text.replies.source import Source

_NAME = re.compile(r"[\w.:/-]{1,256}")


class Calls:
    def __init__(
        self,
        schemas: Mapping[str, Json],
        emit: Callable[[Piece], None],
        *,
        is_sure: bool = True,
        takes_others: bool = False,
    ) -> None:
        """`is_sure` says that the opener can mean nothing but a call. `takes_others` lets it name any tool."""
        self.is_open = False  # its start has been given out, and its end has not
        self.made = 0
        self.schema: Json = {}  # of the call under way
        self._schemas, self._emit, self._is_sure, self._takes_others = schemas, emit, is_sure, takes_others
        self._name = ""
        self._parts: list[str] = []
        self._sent = 0

    def begin(self, name: str) -> None:
        """Where there is doubt that this is a call, it starts only with its arguments."""
        if name not in self._schemas and (short := name.removeprefix("functions.")) in self._schemas:
            name = short
        if name not in self._schemas and not (self._takes_others and _NAME.fullmatch(name)):
            raise ValueError("it names no tool that may be called")
        self._name, self.schema, self._parts, self._sent = name, self._schemas.get(name, {}), [], 0
        if self._is_sure and name in self._schemas:
            self._open()

    def write(self, text: str) -> None:
        """More of the arguments' JSON, which lacks its last brace."""
        self._open()
        self._parts.append(text)

    def flush(self) -> None:
        if text := "".join(self._parts[self._sent :]):
            self._emit(Arguments(text))
        self._sent = len(self._parts)

    def end(self, source: Source) -> None:
        if not self._parts:
            if not (self._is_sure or self._name in self._schemas):
                raise ValueError("it is only a name")
            self.write("{")
        arguments = read_json("".join(self._parts) + "}")
        assert isinstance(arguments, dict)
        self.write("}")
        self.flush()
        self._emit(Call(self._name, arguments))
        self.is_open, self.made = False, self.made + 1
        source.settle()

    def abort(self) -> None:
        if not self._parts:  # clients take empty arguments for {}, and would run the call
            self.write("{")
        self.flush()
        self._emit(Broken())

    def _open(self) -> None:
        if not self.is_open:
            self.is_open = True
            self._emit(CallStart(self._name))
