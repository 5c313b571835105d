import functools
import logging
import os
import signal
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

import boxwood
from boxwood import Box, Child, Supervisor
from boxwood.machines import local_backend
from boxwood.testing import plugin

from support.model_server import serving_models
from support.stage import SharedStage, Stage
from support.trace import Trace

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell's `&` has Ctrl-C ignored. The programs that tests start would inherit that, and several tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["pytester"]


# Files run side by side. These go first, so that no long one is left to run alone at the end.
# The first, which starts a host with KVM, takes a third of the whole run.
LONGEST = ["accelerator", "snapshots", "history", "cluster", "images", "accounting", "examples", "machines"]
LONGEST += ["interpreter", "any_image", "e2b_code", "mcp_sandbox", "e2b_pausing", "program_death", "kept_machines"]
LONGEST += ["hostile", "earlier_releases", "desktop", "first_use", "against_otp", "shortages", "commands", "files"]
LONGEST += ["mounts", "network", "limits", "compile_loop", "command_line", "lifecycle", "messages", "signals"]


def pytest_ignore_collect(collection_path, config):
    """The tests in kvm/ run on a host of their own, when `-m` names them. test_accelerator.py starts one."""
    return (collection_path.name == "kvm" and "kvm" not in config.getoption("-m")) or None


def pytest_collection_modifyitems(items):
    rank = {f"test_{name}": number for number, name in enumerate(LONGEST)}
    # Tests that share a system end their file, or the others would take its spare machine for a leak.
    items.sort(key=lambda item: (rank.get(item.path.stem, len(rank)), item.path, shares_a_system(item)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Show with a failure how busy the host was, and how each actor stood and last ended."""
    report = yield
    if report.failed and call.when == "call":
        lines = [f"The load was {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores."]
        for value in getattr(item, "funcargs", {}).values():
            system = value.system if isinstance(value, Stage) else value
            if isinstance(system, boxwood.System):
                lines += map(str, system.status().values())
        report.sections.append(("Boxwood at the failure", "\n".join(lines)))
    return report


@functools.cache
def warm_up():
    boxwood.start(Supervisor("warm-up", [Child("box", Box)])).stop()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Build the default image before the timeout of the first test that needs it starts to run."""
    if item.get_closest_marker("vm"):
        warm_up()
    return (yield)


@pytest.fixture(autouse=True)
def spares(request, monkeypatch):
    """Tests have spare machines, as users do, unless `without_spares` says why not."""
    if marker := request.node.get_closest_marker("without_spares"):
        assert marker.args, "without_spares needs a reason"
        monkeypatch.setattr(local_backend, "MAX_SPARES", 0)


RUNTIMES = {"stage": ["host", "process"], "box_stage": ["process"], "vm_stage": ["vm"], "host_stage": ["host"]}


def pytest_generate_tests(metafunc):
    """Run a test once on each runtime of its stage, and in a VM as well if it is marked `also_in_vm`."""
    for name in RUNTIMES.keys() & metafunc.fixturenames:
        runtimes = RUNTIMES[name] + (["vm"] if metafunc.definition.get_closest_marker("also_in_vm") else [])
        cases = [pytest.param(each, marks=[pytest.mark.vm] if each == "vm" else []) for each in runtimes]
        metafunc.parametrize(name, cases, indirect=True)


#: `start_tree` for a whole file, which looks for leaks when the file ends.
start_shared_tree = pytest.fixture(scope="module")(plugin.start_tree.__wrapped__)


@pytest.fixture(scope="module")
def shared_system(start_shared_tree):
    return functools.cache(lambda isolation: start_shared_tree(Supervisor("shared", []), isolation))


def shares_a_system(item):
    """Host actors start so quickly that their tests never do."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    on_boxes = any(params.get(name, "host") != "host" for name in RUNTIMES)
    return on_boxes and bool(item.get_closest_marker("shared_system")) and not item.get_closest_marker("own_system")


def _stage():
    @pytest.fixture
    def fixture(request, probe):
        kind, starter = (SharedStage, "shared_system") if shares_a_system(request.node) else (Stage, "start_tree")
        with closing(kind(request.param, request.getfixturevalue(starter), probe)) as stage:
            yield stage

    return fixture


stage, box_stage, vm_stage, host_stage = _stage(), _stage(), _stage(), _stage()


@pytest.fixture
def server():
    """A scripted model server."""
    with serving_models() as server:
        yield server


@pytest.fixture
def trace():
    trace = Trace()
    logging.getLogger("boxwood").addHandler(trace)
    yield trace
    logging.getLogger("boxwood").removeHandler(trace)


@pytest.fixture(scope="module")
def box():
    """One sandbox for a whole file of tests."""
    with boxwood.sandbox() as box:
        yield box
