"""Each model's log, and the daemon's own, which goes by the name None."""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Literal, get_args

from pydantic import Field

from appliance.errors import NotFound
from appliance.home import Home
from appliance.library.names import find
from appliance.store import Store
from appliance.views import View
from appliance.workers.logs import Log
from engine.errors import escaped

Level = Literal["info", "warning", "error"]

LEVELS: tuple[Level, ...] = get_args(Level)
NOTE = r"(moebox|INFO \S+): "  # what the supervisor says of a model, in that model's log and in the daemon's
# A line with no time, such as a traceback's, goes with the entry before it.
ENTRY = re.compile(
    rf"(?P<error>\S+ \S+ (ERROR |CRITICAL |{NOTE}failed: )|Traceback \(|Fatal Python error)"
    rf"|(?P<warning>\S+ \S+ (WARNING |{NOTE}(warning|waiting: |.*; (trying again|starting another|planning again))))"
    r"|(?P<info>\d{4}-\d\d-\d\d )"
)


class LogFilter(View):
    contains: str = Field(default="", max_length=1000, description="Only lines with this text, in any case.")
    level: Level = Field(default="info", description="Only entries that are at least this grave.")
    tail: int | None = Field(default=None, ge=0, le=1 << 31, description="Only so many of the latest lines so far.")


EVERYTHING = LogFilter()


class LogService:
    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store = home, store
        self._own = _LogHandler(Log(home.path / "daemon.log"))
        logging.getLogger().addHandler(self._own)

    def close(self) -> None:
        logging.getLogger().removeHandler(self._own)

    def read(self, name: str | None, wanted: LogFilter = EVERYTHING) -> str:
        return _LineFilter(wanted).apply(self._log(name).read())

    def follow(self, name: str | None, wanted: LogFilter = EVERYTHING) -> Iterator[str]:
        """The log so far and then what is added, in whole lines, until the model is removed.

        While nothing is added it yields "" several times a second, so that the caller can see its client leave.
        """
        log, lines = self._log(name), _LineFilter(wanted)

        def while_listed() -> Iterator[str]:
            with contextlib.suppress(NotFound):
                for text in log.follow():
                    yield lines.apply(text)
                    self._log(name)

        return while_listed()

    def delete(self, model: str) -> None:
        Log(self._home.log_file(model)).delete()

    def _log(self, name: str | None) -> Log:
        return self._own.log if name is None else Log(self._home.log_file(find(self._store, name).name))


class _LineFilter:
    """Takes the log so far, and then each addition to it."""

    def __init__(self, wanted: LogFilter) -> None:
        self._text, self._tail = wanted.contains.casefold(), wanted.tail
        self._levels = LEVELS[LEVELS.index(wanted.level) :]
        self._level: str | None = "info"

    def apply(self, text: str) -> str:
        lines = [line for line in re.findall(r"[^\n]*\n|[^\n]+", text) if self._passes(line)]
        if self._tail is not None:
            lines, self._tail = lines[max(len(lines) - self._tail, 0) :], None
        # A worker's output may quote a model's file, which must not drive the reader's terminal.
        return re.sub(r"[^\n\t]+", lambda run: escaped(run[0]), "".join(lines))

    def _passes(self, line: str) -> bool:
        if entry := ENTRY.match(line):
            self._level = entry.lastgroup
        return self._level in self._levels and self._text in line.casefold()


class _LogHandler(logging.Handler):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self.log = log
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        self.log.append(f"{self.format(record)}\n".encode(errors="replace"))
