"""Wins ice_game.py from its pixels alone. The game runs in one VM, and the player in another.

python examples/ice_player.py [FOLDER FOR THE TRACE]
"""

import shlex
import sys
from collections import deque
from pathlib import Path

import boxwood
from boxwood import Box, BoxwoodError, Child, Rejected, Supervisor
from boxwood.agents.desktop import ActorController, Decision, Desktop, Press, Situation, TraceFolder, Wait, run_desktop

GAME = Path(__file__).with_name("ice_game.py")

COLUMNS, ROWS, CELL = 16, 11, 50
ROCK, SQUARE, GOAL, WON = (0x4A, 0x5D, 0x70), (0xE4, 0x57, 0x2E), (0xF5, 0xB7, 0x00), (0x2C, 0x8C, 0x5A)
WAYS = {"LEFT": (-1, 0), "RIGHT": (1, 0), "UP": (0, -1), "DOWN": (0, 1)}

Cell = tuple[int, int]


def shortest_route(start: Cell, goal: Cell, ice: set[Cell]) -> list[str]:
    routes: dict[Cell, list[str]] = {start: []}
    to_try = deque([start])
    while to_try:
        cell = to_try.popleft()
        for key, (right, down) in WAYS.items():
            x, y = cell
            while (x + right, y + down) in ice:
                x, y = x + right, y + down
            if (x, y) not in routes:
                routes[x, y] = [*routes[cell], key]
                to_try.append((x, y))
    if goal not in routes:
        raise Rejected(f"no route leads from {start} to {goal}")
    return routes[goal]


class Player(Box):
    def on_receive(self, situation: Situation) -> Decision:
        pixel = situation.screenshot.pixel
        if pixel(5, ROWS * CELL + 5) == WON:
            return Decision("The bar has turned green, so the game is won.", done=True)
        cells = [(x, y) for x in range(COLUMNS) for y in range(ROWS)]
        colors = {(x, y): pixel(x * CELL + CELL // 2, y * CELL + CELL // 2) for x, y in cells}
        where = {color: cell for cell, color in colors.items()}
        if SQUARE not in where or GOAL not in where:
            return Decision("The board is not on the screen yet.", Wait(500))
        route = shortest_route(where[SQUARE], where[GOAL], {cell for cell in cells if colors[cell] != ROCK})
        seen = f"The square is at {where[SQUARE]} and the gold at {where[GOAL]}."
        return Decision(f"{seen} The shortest route is {', '.join(route).lower()}.", Press(route[0]))


def main() -> int:
    trace = TraceFolder(sys.argv[1] if sys.argv[1:] else "runs")
    try:
        with boxwood.start(Supervisor("ice", [Child("player", Player)])) as system:
            player, command = ActorController(system.ref("player")), ["python3", GAME.name]
            steps = run_desktop(Desktop(uploads=[GAME]), player, trace, command=command, task="Slide onto the gold.")
    except BoxwoodError as error:
        print(f"ice_player.py: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    for step in steps:
        print(step.reason)
    print(f"To watch it: boxwood desktop inspect {shlex.quote(str(trace.path))}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
