"""`ray start`, kept to loopback. `ray_cluster` runs it."""

import ctypes
import os
import signal
import sys
from unittest import mock

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    if os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0":
        sys.exit("without the environment that ray_cluster sets, Ray would leave loopback")
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)  # So that a killed test leaves no node.

    from ray._private import node, ray_constants, services
    from ray.scripts import scripts

    with (
        # It runs even with the dashboard and the statistics off, and then still asks the clouds' metadata
        # addresses where it is, and tells Ray's makers that the statistics are off.
        mock.patch.object(node.Node, "start_api_server"),
        # Ray would swap 127.0.0.1 for the address by which this host reaches a public name server.
        mock.patch.object(services, "get_node_ip_address", return_value="127.0.0.1"),
        # The environment stops that in every other process, but would also forbid a second node.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", True),
    ):
        scripts.main()
