"""For `disagg apply FILE`: whether to apply the file's API keys, and which settings in force differ from the file."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from disagg.checkpoint.hub import absolute_location, resolve_commit
from launcher.config.access import KEY_VARIABLE, keys_from_environment
from launcher.config.deployment import DeploymentConfig
from launcher.config.settings import flat_settings, public_value
from launcher.supervisor.record import LaunchRecord
from topology.errors import Refused


@dataclass(frozen=True)
class Difference:
    name: str  # such as decode.tp
    in_force: Any
    in_file: Any

    def __str__(self) -> str:
        if self.name == "api_key" and self.in_file:
            return "api_key: the file's keys are not those in force; --unset api_key changes to them"
        if self.name == "api_key":
            return f"api_key: the file has none, so a launch of it is open to all unless {KEY_VARIABLE} is set"
        return f"{self.name}: {json.dumps(self.in_force)}, where the file means {json.dumps(self.in_file)}"


def keys_to_apply(record: LaunchRecord, from_file: DeploymentConfig, unsets_keys: bool) -> list[str]:
    """The file's keys, if they have been edited since the launch or the last `apply`, or with `--unset api_key`."""
    is_edited = not record.has_keys("in-file", from_file.api_key)
    return from_file.api_key if is_edited or unsets_keys else []


def remember_admin_key(record: LaunchRecord, from_file: DeploymentConfig) -> None:
    """Like its API keys, a file's admin key is applied again only once it has been edited."""
    if from_file.admin_key:
        with suppress(Refused):  # the disk is full, but the deployment has the key
            record.remember_keys("admin-in-file", [from_file.admin_key])


def unapplied_variable_note(record: LaunchRecord) -> str | None:
    """The shell's DISAGG_API_KEY may be stale, or belong to another deployment. So `apply` only mentions it."""
    keys = _keys_in_shell()
    if not keys or record.has_keys("in-force", keys):
        return None
    return f"{KEY_VARIABLE} does not hold the keys in force. To serve its keys, add --api-key-env {KEY_VARIABLE}."


def differences(
    record: LaunchRecord, in_force: dict[str, Any], from_file: DeploymentConfig, ignored: Collection[str]
) -> list[Difference]:
    """Compares the settings in force with those that a launch of the file would have."""
    in_file = {name: public_value(name, value) for name, value in flat_settings(from_file).items()}
    ignored = {*ignored, "port"}
    if from_file.model:
        in_file["model"] = absolute_location(from_file.model)
        in_file["served_model_name"] = from_file.served_model_name or from_file.model
    else:
        ignored |= {"revision", "served_model_name"}  # both follow from the model, which is listed
    if from_file.revision:
        ignored.add("revision")  # it was just applied, but the setting in force is the commit that it resolved to
    elif from_file.model and in_force["revision"]:
        with suppress(Refused):
            in_file["revision"] = resolve_commit(from_file.model, None)
    if from_file.require_api_key and not from_file.api_key:  # the file leaves its keys to the environment
        ignored.add("api_key")
    if in_force["autoscale"]:
        ignored |= {"prefill.instances", "decode.instances"}

    differs = {name: value != in_file[name] for name, value in in_force.items() if name in in_file}
    launch_keys = _keys_in_shell() or from_file.api_key
    differs["api_key"] = not any(record.has_keys("in-force", keys) for keys in (from_file.api_key, launch_keys))
    return [
        Difference(name, in_force[name], in_file[name]) for name in differs if differs[name] and name not in ignored
    ]


def _keys_in_shell() -> list[str]:
    with suppress(Refused):  # `apply` does not use the variable, so a bad value is no reason to stop
        return keys_from_environment()
    return []
