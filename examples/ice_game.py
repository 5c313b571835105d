"""Thin Ice: the arrow keys send the square sliding until it hits something. Stop on the goal to win.

python examples/ice_game.py [SEED]
"""

import random
import sys
import tkinter

COLUMNS, ROWS, CELL = 16, 11, 50
ICE, ROCK, SQUARE, GOAL, BAR, WON = "#dcecf5", "#4a5d70", "#e4572e", "#f5b700", "#1f2d3a", "#2c8c5a"
WAYS = {"Left": (-1, 0), "Right": (1, 0), "Up": (0, -1), "Down": (0, 1)}
START = (1, 5)
PAR = 6

Cell = tuple[int, int]


def slide(cell: Cell, way: str, rocks: set[Cell]) -> Cell:
    x, y = cell[0] + WAYS[way][0], cell[1] + WAYS[way][1]
    return slide((x, y), way, rocks) if 0 <= x < COLUMNS and 0 <= y < ROWS and (x, y) not in rocks else cell


def new_level(dice: random.Random) -> tuple[set[Cell], Cell]:
    """Rocks, and a goal that takes exactly PAR moves."""
    while True:
        rocks = {(dice.randrange(COLUMNS), dice.randrange(ROWS)) for _ in range(26)} - {START, (2, 5)}
        seen, edge = {START}, {START}
        for _ in range(PAR):
            edge = {slide(cell, way, rocks) for cell in edge for way in WAYS} - seen
            seen |= edge
        if edge:
            return rocks, dice.choice(sorted(edge))


def bounds(cell: Cell, margin: int) -> tuple[int, int, int, int]:
    x, y = cell[0] * CELL, cell[1] * CELL
    return x + margin, y + margin, x + CELL - margin, y + CELL - margin


class Game(tkinter.Canvas):
    def __init__(self, window: tkinter.Tk, dice: random.Random) -> None:
        width, height = COLUMNS * CELL, (ROWS + 1) * CELL
        super().__init__(window, width=width, height=height, background=ICE, highlightthickness=0)
        self.rocks, self.goal = new_level(dice)
        self.cell, self.moves = START, 0
        for rock in self.rocks:
            self.create_rectangle(bounds(rock, 2), fill=ROCK, width=0)
        self.create_oval(bounds(self.goal, 8), fill=GOAL, width=0)
        self.square = self.create_rectangle(bounds(START, 7), fill=SQUARE, width=0)
        self.bar = self.create_rectangle(0, ROWS * CELL, width, height, fill=BAR, width=0)
        text = f"Slide to the gold with the arrow keys. Par is {PAR}."
        self.label = self.create_text(width // 2, height - CELL // 2, text=text, fill="white", font=("sans", 14))
        window.bind("<KeyPress>", self.on_key)

    def on_key(self, event: tkinter.Event) -> None:
        if event.keysym not in WAYS or self.cell == self.goal:
            return
        if (cell := slide(self.cell, event.keysym, self.rocks)) != self.cell:
            self.cell, self.moves = cell, self.moves + 1
            self.coords(self.square, bounds(cell, 7))
            print(f"move {self.moves}: {event.keysym.lower()} to {cell}")
        if self.cell == self.goal:
            self.itemconfigure(self.bar, fill=WON)
            self.itemconfigure(self.label, text=f"You won in {self.moves} moves!")
            print(f"won in {self.moves} moves")


if __name__ == "__main__":
    window = tkinter.Tk()
    window.title("Thin Ice")
    Game(window, random.Random(sys.argv[1] if sys.argv[1:] else None)).pack()
    window.mainloop()
