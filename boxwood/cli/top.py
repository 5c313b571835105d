"""`boxwood top`. All that comes from the system is shown as a `Text`, which is never markup."""

from __future__ import annotations

import asyncio
import time
from collections import Counter, deque
from contextlib import suppress
from typing import Any, ClassVar

from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import DataTable, Footer, Static
from textual.widgets.data_table import ColumnKey

from boxwood.actors import futures
from boxwood.actors.errors import BoxwoodError
from boxwood.cli import listing
from boxwood.cli.listing import Row
from boxwood.cli.rates import with_rates
from boxwood.supervisors.control import protocol
from boxwood.supervisors.control.client import Gone, Running
from boxwood.transport.line import one_line
from boxwood.transport.text import clip, printable

_LOG_ENTRIES = 200
_LOG_LINE_CHARS = 500
_NAME_CHARS = 48
_WIDE = 100
_FIGURES = ("RESTARTS", "QUEUED", "STORED", "OLDEST", "MSG/S", "CPU", "MEMORY", "UP")
_GREEN, _AMBER, _RED, _GREY = "#7ec98f", "#e5b567", "#f07178", "#8a929c"
_STATES = {"running": _GREEN, "stopped": _GREY}
_LOG_STYLES = {"output": "", "info": _GREEN}


class _Confirm(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [("y,r,enter", "dismiss(True)"), ("n,q,escape", "dismiss(False)")]

    def __init__(self, row: Row) -> None:
        super().__init__()
        self._row = row

    def compose(self) -> ComposeResult:
        cost = {"actor": "It loses its state.", "box": "It loses its memory and its files."}
        if "stored" in self._row:
            cost = dict.fromkeys(cost, "It keeps only what is stored.")
        yield Static(
            Text.assemble(
                (f"Restart {one_line(self._row['name'])}?", "bold"),
                f"\n{cost.get(self._row['kind'], 'All that is under it restarts too.')}\n\n",
                *(("y", f"bold {_AMBER}"), " restart   ", ("n", f"bold {_AMBER}"), " cancel"),
            )
        )


class Top(App[None]):
    TITLE = "boxwood top"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "restart", "Restart"),
        Binding("tab", "focus_next", "Next pane", priority=True),
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False),
    ]
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (_WIDE, "-wide")]  # noqa: RUF012 - Textual's own declaration
    CSS = """
        #summary { height: 1; padding: 0 1; background: $panel; }
        DataTable { height: auto; max-height: 50%; background: $background; }
        DataTable > .datatable--header { background: $background; color: $text-muted; }
        DataTable > .datatable--cursor, DataTable:focus > .datatable--cursor { background: $primary 35%; }
        DataTable:focus, DataTable:focus > .datatable--header { background-tint: transparent; }
        #details { height: 1fr; }
        .-wide #details { layout: horizontal; }
        .-wide #report { width: 60%; }
        .-narrow #report { height: 60%; }
        VerticalScroll { border: round $panel-lighten-2; border-title-color: $text; padding: 0 1; }
        VerticalScroll, DataTable { scrollbar-size: 1 1; scrollbar-color: $panel; scrollbar-background: $background; }
        VerticalScroll:focus { border: round $primary; }
        _Confirm { align: center middle; }
        _Confirm Static { width: auto; max-width: 90%; padding: 1 3; border: round $warning; background: $surface; }
    """

    def __init__(self, system: Running, interval: float) -> None:
        super().__init__()
        self._system = system
        self._interval = interval
        self._rows: dict[str, Row] = {}
        self._cells: dict[str, dict[str, Text]] = {}
        self._selected: str | None = None
        self._details_due = asyncio.Event()
        self._summary = Static(id="summary")
        self._table: DataTable[Text] = DataTable(cursor_type="row", cursor_foreground_priority="renderable")
        self._log_text, self._crash_text = Static(id="log"), Static(id="crash")
        self._log_pane = VerticalScroll(self._log_text)
        self._crash_pane = VerticalScroll(self._crash_text, id="report")

    def compose(self) -> ComposeResult:
        yield self._summary
        yield self._table
        yield Container(self._log_pane, self._crash_pane, id="details")
        yield Footer()

    def on_mount(self) -> None:
        self._crash_pane.display = False
        self._crash_pane.border_title = "last crash"
        self._watch_tree()
        self._watch_selected()

    def on_data_table_row_highlighted(self, _: DataTable.RowHighlighted) -> None:
        names = list(self._rows)  # The event may be older than the table.
        if names and (name := names[min(self._table.cursor_row, len(names) - 1)]) != self._selected:
            self._selected = name
            self._details_due.set()

    @work
    async def action_restart(self) -> None:
        row = self._rows.get(self._selected or "")
        if row is None:
            return
        if await self.push_screen_wait(_Confirm(row)):
            try:
                await self._ask(protocol.Restart(row["name"]))
            except BoxwoodError as error:
                self.notify(printable(str(error)), severity="error", markup=False)
            else:
                self.notify(f"restarted {one_line(row['name'])}", markup=False)

    @work
    async def _watch_tree(self) -> None:
        earlier: list[Row] = []
        then = time.monotonic()
        while True:
            try:
                [rows] = await self._ask(protocol.Status())
            except BoxwoodError as error:
                ended = isinstance(error, Gone)
                self._say(Text("has ended; this is how it last stood" if ended else one_line(str(error)), _RED))
                if ended:
                    return
            else:
                now = time.monotonic()
                self._show_tree(with_rates(rows, earlier, now - then))
                earlier, then = rows, now
                self._details_due.set()
            await asyncio.sleep(self._interval)

    @work
    async def _watch_selected(self) -> None:
        entries: deque[Row] = deque(maxlen=_LOG_ENTRIES)
        shown = report = None
        while await self._details_due.wait():
            self._details_due.clear()
            if (name := self._selected) is None:
                continue
            with suppress(BoxwoodError):  # The summary says what is wrong.
                seen = entries[-1]["number"] if entries and name == shown else 0
                news = await self._ask(protocol.Logs(name, seen, _LOG_ENTRIES))
                crashed = self._rows.get(name, {}).get("crashes")
                [latest] = await self._ask(protocol.Crash(name)) if crashed else [None]
                if name != shown:
                    entries.clear()
                    self._log_pane.border_title = Text(f"log of {one_line(name)}")
                    self._log_pane.anchor()
                if news or name != shown:
                    entries += news
                    self._log_text.update(Text("\n").join(map(_log_line, entries)))
                if latest != report:
                    self._crash_pane.display = latest is not None
                    self._crash_text.update(Text(printable(latest or "")))
                shown, report = name, latest

    async def _ask(self, request: protocol.Request) -> list[Any]:
        # Not on one of Textual's threads, which a suspended system would keep from ending.
        return await asyncio.wrap_future(futures.in_background(lambda: list(self._system.stream(request))))

    def _say(self, text: Text) -> None:
        name = (one_line(self._system.tree or ""), "bold")
        self._summary.update(Text.assemble(name, (f"  {self._system.id}   ", _GREY), text))

    def _show_tree(self, rows: list[Row]) -> None:
        table, with_nodes = self._table, any(row["node"] for row in rows)
        hidden = set() if with_nodes else {"NODE"}
        if any("stored" in row for row in rows):
            hidden |= {"RESTARTS", "KIND"} if self.size.width < _WIDE else set()
        else:
            hidden |= {"STORED", "OLDEST"}
        if self.size.width < _WIDE:
            hidden |= {"UP", "LAST EXIT", "KIND"} if with_nodes else {"UP", "LAST EXIT"}
        self._rows = {row["name"]: row for row in rows}
        cells = {
            row["name"]: {title: text for title, text in _cells(row, branch).items() if title not in hidden}
            for row, branch in zip(rows, listing.branches(rows), strict=True)
        }
        if _shape(cells) != _shape(self._cells):
            place, scrolled = table.cursor_row, table.scroll_offset.y
            table.clear(columns=True)
            for title in next(iter(cells.values()), ()):
                table.add_column(Text(title, justify="right" if title in _FIGURES else "left"), key=title)
            for name, row in cells.items():
                table.add_row(*row.values(), key=name)
            table.scroll_to(y=scrolled, animate=False)
            table.move_cursor(row=list(cells).index(self._selected) if self._selected in cells else place)
        else:
            for name, row in cells.items():
                for title, text in row.items():
                    if (text, text.style) != (old := self._cells[name][title], old.style):
                        wider = text.cell_len > table.columns[ColumnKey(title)].content_width
                        table.update_cell(name, title, text, update_width=wider)
        self._cells = cells
        self._say(_totals(rows))


def _shape(cells: dict[str, dict[str, Text]]) -> tuple[list[str], list[str]]:
    return list(cells), list(next(iter(cells.values()), ()))


def _cells(row: Row, branch: str) -> dict[str, Text]:
    is_parent = row["kind"] in ("supervisor", "pool", "keyed")

    def figure(text: str, style: str = "") -> Text:
        return Text(text, style or (_GREY if is_parent or text in ("0", "0%") else ""), justify="right")

    rate, cause = row["per_second"], row["exit"]["cause"] if row["exit"] else ""
    name = clip(one_line(row["name"]), _NAME_CHARS)
    return {
        "NAME": Text.assemble((branch, _GREY), (name, "bold" if is_parent else "")),
        "KIND": Text(row["kind"], _GREY),
        "STATE": Text(row["state"], _STATES.get(row["state"], _AMBER)),
        "RESTARTS": figure(str(row["restarts"]), _AMBER if row["restarts"] else ""),
        "QUEUED": figure(listing.count(row, "queued"), _AMBER if row["queued"] else ""),
        **{title: figure(listing.stored_cells(row).get(title, "")) for title in ("STORED", "OLDEST")},
        "MSG/S": figure("" if rate is None else f"{rate:.1f}" if 0 < rate < 10 else f"{rate:,.0f}"),
        "CPU": figure("" if row["cpu_percent"] is None else f"{row['cpu_percent']:.0f}%"),
        "MEMORY": figure(listing.memory(row["memory_bytes"])),
        "UP": figure(listing.duration(row["uptime_seconds"]), _GREY),
        "NODE": Text(one_line(row["node"] or "")),
        "LAST EXIT": Text(cause, _GREY if cause in ("normal", "shutdown") else _RED),
    }


def _totals(rows: list[Row]) -> Text:
    workers = [row for row in rows if row["kind"] in ("actor", "box") and row["parent"]]
    states = Counter(row["state"] for row in workers)
    parts = [Text(f"{count} {state}", _STATES.get(state, _AMBER)) for state, count in sorted(states.items())]
    if keyed := [row for row in rows if "keys_awake" in row]:
        awake, asleep = (sum(row[field] for row in keyed) for field in ("keys_awake", "keys_asleep"))
        parts.append(Text(f"keys: {awake} awake, {asleep} asleep", _GREY))
    crashes, dead = (sum(row[field] for row in rows) for field in ("crashes", "dead_letters"))
    parts.append(Text(f"{crashes} crash{'es' * (crashes != 1)}", _RED if crashes else _GREY))
    parts.append(Text(f"{dead} dead letter{'s' * (dead != 1)}", _AMBER if dead else _GREY))
    return Text("   ").join(parts)


def _log_line(entry: Row) -> Text:
    """Of a crash report, just the headline: the whole has a pane of its own."""
    text = printable(clip(entry["text"].partition("\n")[0], _LOG_LINE_CHARS))
    mark = " | " if entry["kind"] == "output" else " "
    return Text.assemble((listing.clock(entry["time"]) + mark, _GREY), (text, _LOG_STYLES.get(entry["kind"], _RED)))
