"""Turns a system's running totals into rates."""

from boxwood.cli.listing import Row


def with_rates(rows: list[Row], earlier: list[Row], seconds: float) -> list[Row]:
    """Adds `per_second` and `cpu_percent`, None where unknown. A parent gets the sums of those below it."""
    before = {row["name"]: row for row in earlier}
    rated = {row["name"]: row | _rates(row, before.get(row["name"]), seconds) for row in rows}
    for row in reversed(rated.values()):  # Children come after their parents.
        if parent := rated.get(row["parent"]):
            for field in ("per_second", "cpu_percent", "memory_bytes"):
                if row[field] is not None and (field, parent["kind"]) != ("per_second", "keyed"):
                    parent[field] = (parent[field] or 0) + row[field]
    return list(rated.values())


def _rates(row: Row, before: Row | None, seconds: float) -> Row:
    if before is None or row["kind"] not in ("actor", "box", "keyed"):  # A key may be awake for less than one look.
        return {"per_second": None, "cpu_percent": None}
    # A new incarnation's clock starts wherever its spare machine's stood.
    same = (row["pid"], row["restarts"]) == (before["pid"], before["restarts"])
    timed = same and None not in (row["cpu_seconds"], before["cpu_seconds"])
    return {
        "per_second": max(0, row["handled"] - before["handled"]) / seconds,
        "cpu_percent": max(0, row["cpu_seconds"] - before["cpu_seconds"]) / seconds * 100 if timed else None,
    }
