"""The JSON of `disagg status`: the routers' last /status, plus what only the supervisor knows.

It therefore works while the routers are down.
"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from disagg.router.status import InstanceState, InstanceStatus
from launcher.supervisor.autoscaler import Autoscaler
from launcher.supervisor.changes import ChangeQueue
from launcher.supervisor.instances import InstanceService
from launcher.supervisor.links import slow_link_warning
from launcher.supervisor.services import SupervisedService
from launcher.supervisor.supervisor import Supervisor

CHANGES_SHOWN = 10


def status_json(supervisor: Supervisor, queue: ChangeQueue, autoscaler: Autoscaler) -> dict[str, Any]:
    context = supervisor.context
    target = context.desired.in_force
    routers = supervisor.routers
    status = routers.status
    reported = {row.name: row for row in status.instances}
    plans = supervisor.plans
    changes = [change for change in queue.changes.values() if change.has_begun]
    return status.to_json() | {
        "model": target.resolved.served_model_name,
        "weights": target.resolved.model_location,
        "revision": target.config.revision,
        "adapters": {name: adapter.digest[:12] for name, adapter in target.resolved.adapters.items()},
        "has_trainer_weights": bool(target.files.received),
        "dummy_weights": any(each.spec.target.config.has_dummy_weights for each in supervisor.instances),
        "settings": target.settings,
        "engine": target.resolved.engine,
        "ready": status.ready and any(router.state is InstanceState.READY for router in routers.services),
        "url": routers.url,
        "dashboard": context.dashboard,
        "logs": context.record.folder,
        "launcher_pid": context.record.launcher.pid,
        "routers": target.config.routers,
        "router": _routers_json(routers.services),
        "instances": [_instance_json(each, reported.get(each.name)) for each in supervisor.instances],
        "links": [asdict(link) | {"warning": slow_link_warning(link, plans)} for link in supervisor.links()],
        "autoscale": autoscaler.to_json(),
        "changes": [change.to_json() for change in changes[-CHANGES_SHOWN:]],
    }


def _instance_json(instance: InstanceService, reported: InstanceStatus | None) -> dict[str, Any]:
    version = instance.spec.version
    reported = reported or InstanceStatus(instance.name, instance.plan.role, InstanceState.STARTING, version)
    row = reported.to_json() | instance.plan.summary() | _service_json(instance) | {"version": version}
    if instance.state is InstanceState.READY:  # the routers may not have connected to it yet
        row["state"] = reported.state
    return row


def _service_json(service: SupervisedService) -> dict[str, Any]:
    return {
        "name": service.name,
        "state": service.reported_state,
        "stage": service.actors.stage,
        "pids": list(service.actors.pids),
        "restarts": service.restarts,
        "last_error": str(service.last_error) if service.last_error else None,
    }


def _routers_json(routers: Sequence[SupervisedService]) -> dict[str, Any]:
    """All routers summarized as one service, with each router's own fields under `processes`."""
    best = min(routers, key=lambda each: (each.state is not InstanceState.READY, each.state is InstanceState.FAILED))
    return {
        "state": best.reported_state,
        "stage": best.actors.stage,
        "pids": [pid for router in routers for pid in router.actors.pids],
        "restarts": sum(router.restarts for router in routers),
        "last_error": next((str(router.last_error) for router in routers if router.last_error), None),
        "processes": list(map(_service_json, routers)),
    }
