"""Sandboxes and snapshots as E2B's API describes them."""

from typing import Any

from boxwood import Machine
from boxwood.e2b.sandboxes.fleet import Fleet, Sandbox
from boxwood.e2b.sandboxes.records import SnapshotRecord

# The SDKs decide what they may ask for by the version of E2B's daemon.
_DAEMON_VERSION = "0.6.4"
# The SDKs make host names in it. With none they would use E2B's, and send tokens there.
_DOMAIN = "boxwood.invalid"


def summary(fleet: Fleet, sandbox: Sandbox) -> dict[str, Any]:
    record = sandbox.record
    machine = fleet.templates.get(record.contents.template) or Machine()
    return {
        "sandboxID": record.id,
        "templateID": record.origin,
        "alias": record.origin,
        "clientID": "boxwood",
        "envdVersion": _DAEMON_VERSION,
        "state": "running" if sandbox.run else "paused",
        "startedAt": record.started,
        "endAt": record.ends,
        "pausedRetentionSeconds": record.retention,
        "expiresAt": None if sandbox.run else sandbox.due,
        "cpuCount": machine.cpus,
        "memoryMB": machine.memory_mib,
        "diskSizeMB": machine.disk_mib,
        "metadata": record.metadata,
        "volumeMounts": [],
    }


def access(fleet: Fleet, sandbox: Sandbox) -> dict[str, Any]:
    return summary(fleet, sandbox) | {
        "domain": _DOMAIN,
        "envdAccessToken": fleet.store.token("access", sandbox.record.id),
        "trafficAccessToken": fleet.store.token("traffic", sandbox.record.id),
    }


def detail(fleet: Fleet, sandbox: Sandbox) -> dict[str, Any]:
    record = sandbox.record
    rules = {"allowOut": record.egress.allow, "denyOut": record.egress.deny}
    return access(fleet, sandbox) | {
        "allowInternetAccess": record.egress.internet,
        "network": {name: rule for name, rule in rules.items() if rule is not None},
        "lifecycle": {"onTimeout": "pause" if record.auto_pause else "kill", "autoResume": record.auto_resume},
        **({} if sandbox.run else {"pauseMode": "full" if record.contents.memory else "filesystem"}),
    }


def snapshot(record: SnapshotRecord) -> dict[str, Any]:
    return {"snapshotID": record.id, "names": [record.id] if record.named else []}
