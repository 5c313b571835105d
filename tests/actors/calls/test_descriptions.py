"""`exposed.methods`: what a caller that speaks JSON is told of a class, and how its arguments are made."""

from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Annotated

import pydantic
import pytest
from msgspec import Meta

from boxwood import Actor, BadMessage, Message, exposed


class Line(Message):
    item: str


class Address(pydantic.BaseModel):
    town: str = pydantic.Field(min_length=2)


class Locker(pydantic.BaseModel):
    number: int


class Shop(Actor):
    @exposed
    def order(self, lines: list[Line], to: Address | Locker, *, copies: Annotated[int, Meta(ge=1)] = 1) -> None:
        """Place an order."""

    @exposed
    def odd(self, a: bytes, b: date | None = None, /, *rest: Path, **more: dict[int, Address]) -> Iterator[int]: ...

    def hidden(self) -> None: ...


ORDER, ODD = exposed.methods(Shop)


def test_each_exposed_method_is_described_by_its_docstring_and_its_annotations():
    assert [(each.name, each.doc, each.streams) for each in (ORDER, ODD)] == [
        ("order", "Place an order.", False),
        ("odd", "", True),
    ]
    properties = ORDER.schema["properties"]
    assert ORDER.schema["required"] == ["lines", "to"]
    assert properties["copies"] == {"type": "integer", "minimum": 1, "default": 1}
    assert properties["lines"]["items"] == {"$ref": "#/$defs/Line"}
    assert ORDER.schema["$defs"]["Line"]["properties"]["item"] == {"type": "string"}
    assert [each["required"] for each in properties["to"]["anyOf"]] == [["town"], ["number"]]
    assert ODD.schema["properties"]["rest"] == {"type": "array", "items": {"type": "string"}}


def test_json_becomes_the_arguments_that_the_annotations_name():
    bound = ORDER.bind({"lines": [{"type": "Line", "item": "figs"}], "to": {"number": 3}})
    assert (bound.args, bound.kwargs) == (([Line("figs")], Locker(number=3)), {})
    bound = ODD.bind({"a": "AP8=", "rest": ["/x"], "more": {"k": {"1": {"town": "Ely"}}}})
    assert (bound.args, bound.kwargs) == ((b"\0\xff", None, Path("/x")), {"k": {1: Address(town="Ely")}})
    assert ODD.bind({"a": "", "b": "2020-01-02"}).args == (b"", date(2020, 1, 2))


@pytest.mark.parametrize(
    ("wrong", "cause"), [({"copies": 0}, "copies"), ({"to": {"town": "E"}}, "town"), ({"colour": 1}, "colour")]
)
def test_arguments_that_do_not_fit_are_refused_by_name(wrong, cause):
    with pytest.raises(BadMessage, match=cause):
        ORDER.bind({"lines": [], "to": {"number": 1}} | wrong)
