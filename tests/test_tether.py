import signal
import time

from boxwood.machines.tether import tethered

from support import programs


def test_a_tether_that_was_paused_keeps_its_command():
    command = ["sh", "-c", "sleep 0.5; echo ready; read line; sleep 0.3; echo $line"]
    with programs.running(*tethered(command)) as tether:
        programs.read_until(tether, "ready")
        tether.send_signal(signal.SIGSTOP)
        time.sleep(0.3)  # The pause, which is longer than any of its waits.
        tether.send_signal(signal.SIGCONT)
        assert (tether.communicate("kept\n")[0], tether.returncode) == ("kept\n", 0)
