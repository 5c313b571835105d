"""Which libraries may be imported ahead of a box's module."""

import pytest

from boxwood.machines.code.leading_imports import preload_for
from boxwood.transport.frames import Load


def libraries(source):
    return [module for module, _ in preload_for(Load({"app.py": source}, "app", "app.py", {})).imports]


@pytest.mark.parametrize(
    "between",
    ['"""A docstring."""', "__all__ = ['a']", "if TYPE_CHECKING:\n    import never", "import app", "# A comment."],
)
def test_a_statement_that_does_nothing_is_passed_over(between):
    assert libraries(f"import a, b.c as d\n{between}\nfrom e import f".encode()) == ["a", "b.c", "e"]


@pytest.mark.parametrize(
    "between",
    [
        "os.environ['OMP_NUM_THREADS'] = '1'",
        "sys.path.insert(0, 'lib')",
        "flag = setup()",
        "odd = {[]}",
        "try:\n    import optional\nexcept ImportError:\n    pass",
        "if os.name == 'nt':\n    import winreg",
        "def f():\n    import late",
        "from . import beyond_the_top",
    ],
)
def test_nothing_is_taken_from_after_a_statement_that_may_act(between):
    assert libraries(f"import os\n{between}\nimport numpy".encode()) == ["os"]


def test_source_as_editors_save_it_is_read_and_broken_source_gives_nothing():
    assert libraries(b"\xef\xbb\xbfimport a\r\n\r\nimport b\r\n") == ["a", "b"]
    assert libraries(b"import a\n(") == libraries(b"import a\0") == []


def test_the_users_modules_are_followed_in_the_order_in_which_they_run():
    files = {
        "shop/__init__.py": b"import first",
        "shop/till.py": b"from second import x, y\nfrom . import prices\nimport settings\nimport too_late",
        "shop/prices.py": b"import shop.till\nimport third",
        "shop/unused.py": b"import unused",
        "settings.py": b"import fourth\nfourth.configure()",
    }
    preload = preload_for(Load(files, "shop.till", None, {}))
    assert preload.imports == [("first", []), ("second", ["x", "y"]), ("third", []), ("fourth", [])]
    assert preload.own_modules == ["settings", "shop"]
    assert list(preload.leading) == ["shop", "shop.till", "shop.prices", "settings"]
