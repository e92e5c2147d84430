"""An update in place reaches an instance that crashed after the old files were overwritten."""

import asyncio
from unittest.mock import Mock

import pytest

from disagg.checkpoint.digests import LoadedFiles
from disagg.router.status import InstanceState
from launcher.supervisor.actor_group import ActorGroup
from launcher.supervisor.instances import InstanceService
from launcher.supervisor.reconciler import (
    ActionKind,
    ActualState,
    DesiredState,
    InstanceSpec,
    ObservedInstance,
    ServiceStatus,
    next_actions,
)
from launcher.supervisor.services import PermanentFailure, PlannedStop
from launcher.supervisor.target import Target
from launcher.supervisor.version_files import VersionFiles
from tests.launcher.supervisor.test_reconciler import resolved


def spec_of(version):
    target = Target(resolved(), version, VersionFiles(weights={"model.safetensors": version}))
    return InstanceSpec(target.resolved.plan.instances[0], target)


def actions(instance, status):
    desired = DesiredState(spec_of(2).target, {1: spec_of(2)})
    return next_actions(desired, ActualState([], {1: ObservedInstance(instance.spec, status)}))


def test_one_that_has_failed_starts_again_on_the_new_files():
    instance = InstanceService(Mock(), spec_of(1), lambda: None)
    assert not actions(instance, ServiceStatus(InstanceState.STOPPING))
    instance.give_up()
    assert actions(instance, instance.status) == [(ActionKind.CHANGE_ROLE, 1)]
    asyncio.run(instance.change_role(spec_of(2)))
    assert actions(instance, instance.status) == [(ActionKind.START, 1)]


def test_one_that_is_restarting_is_not_given_up(monkeypatch):
    monkeypatch.setattr(ActorGroup, "loaded_files", [LoadedFiles("new", spec_of(2).target.files.weights, {})])
    instance = InstanceService(Mock(), spec_of(1), lambda: None)
    with pytest.raises(PermanentFailure):
        asyncio.run(instance._follow())
    asyncio.run(instance.change_role(spec_of(2)))
    with pytest.raises(PlannedStop):
        asyncio.run(instance._follow())
