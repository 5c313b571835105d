"""`boxwood doctor`."""

import time

from rich.console import Console
from rich.text import Text

from boxwood.actors.actor import Box
from boxwood.actors.errors import StartFailed
from boxwood.machines import requirements
from boxwood.machines.cache import home
from boxwood.machines.qemu import accelerator
from boxwood.supervisors.declarations import Child, Supervisor
from boxwood.supervisors.system.system import start


def examine(*, boot: bool) -> bool:
    """Print a line for each requirement. True if VMs can run."""
    console = Console(highlight=False, soft_wrap=True)

    def report(mark: str, style: str, text: str) -> None:
        console.print(Text.assemble((f"{mark:8}", style), text))

    needs = requirements.to_run() + requirements.to_build()
    for need in needs:
        report(*(("ok", "green") if need.met else ("missing", "red")), need.what)
    for feature, extra in [("Image.oci", requirements.for_oci()), ("Image.dockerfile", requirements.for_dockerfile())]:
        for remedy in requirements.remedies(extra):
            report("note", "yellow", f"only {feature} needs this: {remedy}")
    try:
        chosen = accelerator.choose()
    except StartFailed as error:
        chosen = None
        report("missing", "red", str(error))
    else:
        text = f"the accelerator is {chosen} ({accelerator.VARIABLE}={accelerator.setting()})"
        if chosen == "kvm":
            report("ok", "green", f"KVM: {text}")
        else:
            reason = accelerator.why_not_kvm()
            report("note", "yellow", text)
            report("note", "yellow", accelerator.emulation_notice() + (f" ({reason})" if reason else ""))
    report("note", "dim", f"the cache is {home.cache_dir()}")
    if commands := requirements.remedies(needs):
        console.print(Text("\n    ".join(["\nTo mend that:", *commands])))
        return False
    if boot and chosen:
        began = time.monotonic()
        with start(Supervisor("doctor", [Child("box", Box)])):
            report("ok", "green", f"a box started in {time.monotonic() - began:.1f} s")
    return chosen is not None
