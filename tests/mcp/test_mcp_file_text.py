"""How a file is shown to a model, and edited for it."""

import pytest

from boxwood.mcp.file_text import lines_of, replaced
from boxwood.mcp.tool import ToolError

SAVED = [b"a\n\nb\n", b"\xef\xbb\xbfa\r\n\r\nb\r\n", b"a\n\nb"]


@pytest.mark.parametrize("data", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(data):
    assert lines_of(data, 1, None)[0].removesuffix("\n") == "a\n\nb"
    assert lines_of(data, 1, 2) == ("a\n\n", "[Lines 1 to 2 of 3]")
    assert lines_of(data, 3, 99) == ("b\n", "[Lines 3 to 3 of 3]")
    with pytest.raises(ToolError, match="only 3 lines"):
        lines_of(data, 4, None)


@pytest.mark.parametrize("data", [*SAVED, b"\xff a\n\nb"])
def test_an_edit_keeps_the_line_endings_and_every_other_byte(data):
    assert replaced(data, "a\n\nb", "\\1\n\nc", False) == (data.replace(b"a", b"\\1").replace(b"b", b"c"), 1)


def test_an_edit_needs_one_exact_match_unless_all_are_wanted():
    with pytest.raises(ToolError, match="not in the file"):
        replaced(b"a a", ".", "b", True)
    with pytest.raises(ToolError, match="2 times"):
        replaced(b"a a", "a", "b", False)
    assert replaced(b"a a", "a", "", True) == (b" ", 2)
