"""`python offline.py PROGRAM.py ...` runs a program, and ends it before it can look up a name or reach an address."""

import os
import runpy
import socket
import sys


def refuse_the_network(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and arguments[0].family != socket.AF_UNIX):
        print(f"The program tried to use the network: {event}{arguments}", flush=True)
        os._exit(70)


if __name__ == "__main__":
    sys.addaudithook(refuse_the_network)
    del sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
