"""How long the supervisor waits for each thing."""

from dataclasses import dataclass

from engine.server.spec import DRAIN_SECONDS


@dataclass(frozen=True)
class Timeouts:
    """In seconds."""

    report: float = 1  # between reports from a worker that is ready
    stall: float = 180  # a load may take any time, so long as it moves
    step: float = 120  # for a report, and for a step beyond what its plan allows it
    frozen: float = 5  # with no report for this long, the other workers stop waiting for its turn on the cores to end
    greeting: float = 30  # for the first report of a worker that is adopted
    drain: float = DRAIN_SECONDS  # for the requests of a worker that is to stop
    stop: float = 15  # from SIGTERM, which follows its last request, to SIGKILL
    shutdown: float = 3  # the same, when the daemon itself is ending, and waits for no request
    back_off: tuple[float, ...] = (1, 2, 4)  # before each new try
    recovery: float = 600  # a worker that has served this long has its earlier crashes forgiven
    outage: float = 10  # between looks for a driver, a disk or Docker that is away
    stay: float = 60  # the longest that a busy model keeps another waiting, on account of its own load's length
    lull: float = 1  # with no request for this long, it is no longer busy
    stale: float = 300  # with none for this long, a model that a request loaded makes way for another's speed alone
