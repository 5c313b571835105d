"""Turns what a control socket says into plain text."""

import json
import time
import unicodedata
from collections.abc import Iterable
from typing import Any

from boxwood.transport.limits import MIB
from boxwood.transport.line import one_line
from boxwood.transport.text import printable

Row = dict[str, Any]

_NUMERIC = ("RESTARTS", "QUEUED", "STORED", "OLDEST", "DEAD", "HANDLED", "UP", "CPU", "MEMORY", "PID")
#: Columns that are shown only for a tree with durable actors or keys.
STORED_TITLES = ("STORED", "OLDEST", "DEAD", "KEYS")


def as_json(value: Any) -> str:
    """One line, in which all that a terminal would act on is escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def ps(rows: list[Row]) -> str:
    columns = {
        "NAME": [row["name"] for row in rows],
        "KIND": [row["kind"] for row in rows],
        "STATE": [row["state"] for row in rows],
        "RESTARTS": [str(row["restarts"]) for row in rows],
        "QUEUED": [count(row, "queued") for row in rows],
        **{title: [cells.get(title, "") for cells in map(stored_cells, rows)] for title in STORED_TITLES},
        "HANDLED": [count(row, "handled") for row in rows],
        "UP": [duration(row["uptime_seconds"]) for row in rows],
        "CPU": ["" if row["cpu_seconds"] is None else f"{row['cpu_seconds']:.1f}s" for row in rows],
        "MEMORY": [memory(row["memory_bytes"]) for row in rows],
        "PID": [str(row["pid"] or "") for row in rows],
        "NODE": [row["node"] or "" for row in rows],
        "LAST EXIT": [row["exit"]["cause"] if row["exit"] else "" for row in rows],
    }
    return table({title: cells for title, cells in columns.items() if any(cells)})


def stored_cells(row: Row) -> dict[str, str]:
    if "stored" not in row:
        return {}
    return {
        "STORED": str(row["stored"]),
        "OLDEST": duration(row["stored_age_seconds"]),
        "DEAD": str(row["stored_dead_letters"] or ""),
        "KEYS": f"{row['keys_awake']} awake, {row['keys_asleep']} asleep" if "keys_awake" in row else "",
    }


def tree(rows: list[Row]) -> str:
    def remarks(row: Row) -> Iterable[str]:
        if row["node"]:
            yield f"on {row['node']}"
        if row["restarts"]:
            yield f"{row['restarts']} restart{'s' * (row['restarts'] != 1)}"
        if row["queued"]:
            yield f"{row['queued']} queued"
        if keys := stored_cells(row).get("KEYS"):
            yield keys
        if row["exit"]:
            yield f"last exit: {row['exit']['cause']}"

    columns = {
        "NAME": [branch + row["name"] for branch, row in zip(branches(rows), rows, strict=True)],
        "KIND": [row["kind"] for row in rows],
        "STATE": [row["state"] for row in rows],
        "": [", ".join(remarks(row)) for row in rows],
    }
    return table(columns).partition("\n")[2]


def keys(found: list[Row]) -> str:
    states = ["awake" if each["awake"] else "asleep" for each in found]
    return table({"KEY": [each["key"] for each in found], "STATE": states}) if found else "there are no keys"


def dead_letters(found: list[Row]) -> str:
    columns = {
        "ID": [str(each["id"]) for each in found],
        "TO": [each["name"] for each in found],
        "AGE": [duration(max(0, time.time() - each["time"])) for each in found],
        "MESSAGE": [" ".join(filter(None, [each["method"] or each["topic"], each["message"]])) for each in found],
        "REASON": [each["reason"] for each in found],
    }
    return table(columns) if found else "there are no stored dead letters"


def nested(rows: list[Row]) -> list[Row]:
    """The roots, each with its `children`."""
    nodes: dict[str, Row] = {row["name"]: row | {"children": []} for row in rows}
    for node in nodes.values():
        if node["parent"]:
            nodes[node["parent"]]["children"].append(node)
    return [node for node in nodes.values() if not node["parent"]]


def branches(rows: list[Row]) -> list[str]:
    """What to draw before each name. The rows are depth first."""
    youngest = {row["parent"]: row["name"] for row in rows}
    trunks: dict[str, str] = {}
    drawn = []
    for row in rows:
        own, below = ("└─ ", "   ") if youngest[row["parent"]] == row["name"] else ("├─ ", "│  ")
        above = trunks.get(row["parent"])
        drawn.append("" if above is None else above + own)
        trunks[row["name"]] = "" if above is None else above + below
    return drawn


def log_entry(entry: Row) -> str:
    """What a box printed stands after a bar, so that it cannot pass for Boxwood's own words."""
    stamp = clock(entry["time"])
    mark = "| " if entry["kind"] == "output" else ""
    return f"{stamp} {mark}" + printable(entry["text"]).replace("\n", "\n" + " " * (len(stamp) + 1) + mark)


def table(columns: dict[str, list[str]]) -> str:
    padded = []
    for title, cells in columns.items():
        texts = [title, *map(one_line, cells)]
        widest = max(map(_width, texts))
        gaps = [" " * (widest - _width(text)) for text in texts]
        padded.append([gap + text if title in _NUMERIC else text + gap for text, gap in zip(texts, gaps, strict=True)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def count(row: Row, field: str) -> str:
    return "" if row["kind"] == "supervisor" else str(row[field])


def clock(seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(seconds))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for unit, size in (("d", 86_400), ("h", 3_600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.0f}s"


def memory(size: int | None) -> str:
    return "" if size is None else f"{size / MIB:.0f} MiB"


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
