"""Compiles the grammar on stdin and throws it away, to see how long that takes. Unlike a thread, this can be ended."""

import signal
import sys
import threading

from llguidance import LLMatcher


def main(seconds: float, stack_bytes: int) -> None:
    grammar = LLMatcher.grammar_from_lark(sys.stdin.buffer.read().decode(errors="replace"))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    threading.stack_size(stack_bytes)
    threading.Thread(target=LLMatcher.validate_grammar, args=(grammar,)).start()


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
