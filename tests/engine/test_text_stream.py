import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.text.stream import TextStream


def run(stops, pieces):
    stream = TextStream(stops)
    return [*map(stream.push, pieces), stream.flush()], bool(stream.stopped)


@pytest.mark.parametrize(
    ("stops", "pieces", "chunks", "stopped"),
    [
        (["END"], ["a", "EN", "D", "more"], ["a", "", "", "", ""], True),
        (["END"], ["a", "EN"], ["a", "", "EN"], False),
        (["END"], ["EN", "E", "x"], ["", "EN", "Ex", ""], False),
        (["aab"], ["aa", "a", "b"], ["", "a", "", ""], True),
        (["abcd", "bc"], ["abcd"], ["a", ""], True),
        ([""], ["a"], ["a", ""], False),
        (["你"], ["a", "你b"], ["a", "", ""], True),
    ],
)
def test_chunks(stops, pieces, chunks, stopped):
    assert run(stops, pieces) == (chunks, stopped)


@given(st.lists(st.text("ab你", min_size=1, max_size=4), max_size=3), st.text("ab你🙂"), st.integers(1, 5))
def test_streamed_equals_whole(stops, text, step):
    chunks, stopped = run(stops, [text[start : start + step] for start in range(0, len(text), step)])
    assert "".join(chunks) == "".join(run(stops, [text])[0])
    assert stopped == any(stop in text for stop in stops)
    assert text.startswith("".join(chunks)) if stopped else "".join(chunks) == text
    assert not any(stop in "".join(chunks) for stop in stops)
