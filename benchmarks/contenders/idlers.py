"""Default boxes, numbered from 0. For each number that it reads, it asks that box and prints the pid of its VM.

It runs on earlier releases too.
"""

import logging
import sys

import boxwood
from contenders.echo import Echo

if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)
    # An ask that is sent just after a kill may go to the dead machine, and is then tried again.
    boxes = [boxwood.Child(f"echo{number}", Echo, redeliver=1) for number in range(int(sys.argv[1]))]
    with boxwood.start(boxwood.Supervisor("bench", boxes, max_restarts=1000)) as system:
        for line in sys.stdin:
            name = f"echo{int(line)}"
            system.ref(name).ask("hello")
            print(system.status()[name].pid, flush=True)
