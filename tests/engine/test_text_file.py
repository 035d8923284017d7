"""The reader of the files that users give."""

import pytest

from engine.text_file import read_text

TEXT = "\t模型 😀\xa0\x0c\x1b[0m\ufeff\u2028\n\nend "


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=ascii)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [TEXT, "", "a"], ids=len)
def test_a_text_is_kept_exactly_however_it_was_saved(tmp_path, text, encoding, newline):
    (tmp_path / "text").write_text(text, encoding=encoding, newline=newline)
    assert read_text(tmp_path / "text", 1000, "") == text
