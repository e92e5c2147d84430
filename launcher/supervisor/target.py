"""A deployment's config with its model version, and what a change of each option means for the running instances.

An option is fixed at the launch, or takes effect at once, or concerns the instances of one role, or makes a new
version of the model. Instances of different versions are never paired. An option that is not listed here makes a new
version on new processes, which is always safe.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from disagg.checkpoint.digests import fingerprint
from disagg.checkpoint.hub import TOKENIZER, resolve_commit
from disagg.router.pool import FIRST_VERSION
from launcher.config.deployment import SECTIONS, DeploymentConfig, EngineOptions, amend, check_bounds
from launcher.config.lora import lora_paths
from launcher.config.parsing import Overrides, flag_name
from launcher.config.settings import flat_settings, public_value
from launcher.planning import ResolvedConfig, resolve
from launcher.planning.adapters import check_adapters, read_adapters, with_lora_defaults
from launcher.planning.engines import PLANNERS
from launcher.supervisor.backends import Backend, backend_of
from launcher.supervisor.version_files import VersionFiles, list_names
from topology.errors import Refused
from topology.inventory import Inventory
from topology.plan import Section

FIXED_OPTIONS = (
    *("host", "port", "served_model_name"),  # clients depend on these
    *("address", "dashboard", "inventory", "gpus", "num_gpus", "gpu_memory", "share_gpus"),  # Ray depends on these
    *("colocated", "routers"),
)
UNCHANGEABLE = (*FIXED_OPTIONS, "engine", "device")  # never suggested as a remedy for a refused `apply`
LIVE_OPTIONS = {
    *("drain_timeout", "start_timeout", "max_restarts", "autoscale", "autoscale_queued_tokens", "autoscale_down_delay"),
    *("local_prefill_tokens", "local_prefill_backlog", "max_queued_requests", "tool_call_parser", "reasoning_parser"),
    *("api_key", "require_api_key", "ssl_certfile", "ssl_keyfile", "otlp_traces_endpoint", "allowed_media_domains"),
    *("admin_key", "logprobs_mode", "trainer_vllm_version", "version_timeout", "lora_modules"),
    *("engine", "device"),  # as long as they resolve to the same engine and device
}
INSTANCE_OPTIONS = {*SECTIONS, *EngineOptions.model_fields, "gpu_memory_utilization", "expert_parallel"}
# Running ranks can take these. The first need a new KV cache and scheduler, and the second only new weights.
CACHE_OPTIONS = {
    *("block_size", "kv_cache_memory", "kv_cache_dtype", "gpu_memory_utilization", "prefix_caching"),
    *("host_cache_memory", "disk_cache", "disk_cache_size"),
    *("max_num_seqs", "max_num_batched_tokens", "target_gap_ms", "speculate"),
}
VALUE_OPTIONS = {"model", "revision", "draft_model", "chat_template", "engine"}


class OptionChange(NamedTuple):
    name: str  # its key in a config file, such as decode.tp
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.name}: {json.dumps(self.old)} -> {json.dumps(self.new)}"


@dataclass(frozen=True)
class Target:
    """What a deployment should run. Targets compare by version alone, since most options can change within one."""

    resolved: ResolvedConfig = field(compare=False, repr=False)
    version: int = FIRST_VERSION
    files: VersionFiles = field(default_factory=VersionFiles, compare=False)  # shared by all targets of the version

    @classmethod
    def at_launch(cls, resolved: ResolvedConfig) -> Self:
        return cls(resolved, files=VersionFiles.read(resolved, weights=False))

    @property
    def config(self) -> DeploymentConfig:
        return self.resolved.config

    @cached_property
    def backend(self) -> Backend:
        return backend_of(self.resolved)

    @property
    def settings(self) -> dict[str, Any]:
        """The options without secrets. None means that the plan or the engine chooses the value."""
        settings = flat_settings(_explicit_config(self.resolved))
        return {name: public_value(name, value) for name, value in settings.items()}

    @property
    def counts(self) -> dict[Section, int]:
        return {section: self.config.role(section).instances for section in SECTIONS}

    def with_counts(self, counts: dict[Section, int]) -> Self:
        """Does not plan again, so that added instances get the same settings as the running ones."""
        roles = {name: getattr(self.config, name).model_copy(update={"instances": n}) for name, n in counts.items()}
        config = self.config.model_copy(update={str(name): role for name, role in roles.items()})
        check_bounds(config)
        return replace(self, resolved=replace(self.resolved, config=config))

    @cached_property
    def lora_layout(self) -> object:
        """Targets with the same value can apply the same adapters."""
        return repr(self.resolved.spec), self.resolved.dtype, self.config.max_lora_rank

    def with_adapter(self, name: str, path: str | None) -> Self:
        """Adds or replaces one adapter, or removes it if there is no path. It reads no other files."""
        resolved = self.resolved
        if not (resolved.spec and self.config.max_loras):
            raise Refused("This deployment has no slots for adapters. First run `disagg apply --max-loras 8`.")
        entries = [{"name": other, "path": each} for other, each in lora_paths(self.config.lora_modules).items()]
        entries = [each for each in entries if each["name"] != name]
        adapters = {other: each for other, each in resolved.adapters.items() if other != name}
        config = amend(self.config, {"lora_modules": entries + [{"name": name, "path": path}] * (path is not None)})
        if path is not None:
            added = read_adapters(lora_paths(config.lora_modules[-1:]))
            check_adapters(config, added, resolved.spec, resolved.dtype)
            adapters |= added
        config = self.config.model_copy(update={"lora_modules": config.lora_modules})
        return replace(self, resolved=replace(resolved, config=config, adapters=adapters))

    def with_options(
        self, options: Overrides, inventory: Inventory, next_version: int, unset: Iterable[str] = ()
    ) -> "Target":
        """Raises Refused for anything that a launch would refuse, and for a change of a fixed option."""
        present = _explicit_config(self.resolved)
        config = amend(present, options, unset)
        if config.model != present.model and "revision" not in options:  # that was a commit of the old model
            config = config.model_copy(update={"revision": None})
        _check_fixed_options(present, config)
        resolved = self._resolve(pin_revision(config), inventory)

        changed = Target(resolved, next_version, VersionFiles.read(resolved, weights=True))
        if changed._has_checkpoint_of(self):
            changed.files.received = self.files.received
        same_options = all(changed.backend.instance_options(s) == self.backend.instance_options(s) for s in SECTIONS)
        if changed._version_options() != self._version_options() or changed.files_changed_from(self):
            if same_options and changed._fits_model_of(self):  # other defaults would cost the ranks their CUDA graphs
                sizes = self.resolved.default_host_cache, self.resolved.batch_limits
                return replace(changed, resolved=replace(resolved, default_host_cache=sizes[0], batch_limits=sizes[1]))
            return changed
        if same_options:
            return replace(self, resolved=replace(self.resolved, config=resolved.config, adapters=resolved.adapters))
        if resolved.max_model_len != self.resolved.max_model_len:
            return changed
        return replace(self, resolved=resolved)

    def fits_processes_of(self, old: "Target", section: Section) -> bool:
        """Whether an instance of the old target can take this one without a restart."""
        own, other = (_without(each.backend.instance_options(section), CACHE_OPTIONS) for each in (self, old))
        return self.backend.updates_in_place and own == other and (self == old or self._fits_model_of(old))

    def _fits_model_of(self, old: "Target") -> bool:
        """Ranks keep their tensors' shapes, their RoPE tables, and the tokenizer that they use for grammars."""

        def fixed(target: Target) -> object:
            options = _without(target._version_options(), VALUE_OPTIONS)
            return options, target.resolved.dtype, target.resolved.max_model_len, target.files.text.get(TOKENIZER)

        return self.backend.updates_in_place and fixed(self) == fixed(old)

    def _has_checkpoint_of(self, old: "Target") -> bool:
        same_place = (self.resolved.model_location, self.config.revision) == (
            old.resolved.model_location,
            old.config.revision,
        )
        return same_place and not old.files.changed(self.files.weights, {}, all_text=False)

    def files_changed_from(self, old: "Target") -> list[str]:
        return old.files.changed(self.files.weights, self.files.text)

    def check_files(self) -> None:
        now = replace(self, files=VersionFiles.read(self.resolved, weights=True))
        if changed := now.files_changed_from(self):
            raise Refused(
                f"The files in {self.resolved.model_location} have changed since they were loaded: "
                f"{list_names(changed)}. Run `disagg apply` to serve the new ones, or put the old ones back."
            )

    def changes_from(self, old: "Target") -> list[OptionChange]:
        before = _flatten(old)
        changes = [OptionChange(name, before[name], new) for name, new in _flatten(self).items() if new != before[name]]
        if self.files_changed_from(old):
            changes.append(OptionChange("model files", str(old.files), str(self.files)))
        for name, adapter in self.resolved.adapters.items():
            if (earlier := old.resolved.adapters.get(name, adapter)).digest != adapter.digest:
                changes.append(OptionChange(f"adapter {name}", earlier.digest[:12], adapter.digest[:12]))
        templates = [each.resolved.chat_template for each in (old, self)]
        if self.config.chat_template == old.config.chat_template and templates[0] != templates[1]:
            changes.append(OptionChange("chat template file", *(fingerprint({}, text) for text in templates)))
        return [_without_secrets(change) for change in changes]

    def _resolve(self, config: DeploymentConfig, inventory: Inventory) -> ResolvedConfig:
        # The inventory has been narrowed by --gpus and --num-gpus already, and may have lost a node since.
        unrestricted = config.model_copy(update={"gpus": None, "num_gpus": None})
        resolved = resolve(unrestricted, trust_hardware=False, inventory=inventory, fixed=UNCHANGEABLE)
        if (resolved.engine, resolved.device) != (self.resolved.engine, self.resolved.device):
            raise Refused(
                f"This needs --engine {resolved.engine} on --device {resolved.device}, because "
                f"{resolved.engine_reason}. A running deployment keeps its engine and its device "
                f"({self.resolved.engine} on {self.resolved.device}), so launch another."
            )
        if config.address is None:
            PLANNERS[resolved.engine].check_installed(config, resolved.engine_reason, resolved.device)
        config = with_lora_defaults(config, resolved.adapters)
        return replace(resolved, config=config, inventory=self.resolved.inventory)

    def _version_options(self) -> dict[str, Any]:
        """The options that all instances of one version share."""
        config = _explicit_config(self.resolved)
        options = config.model_dump(exclude={*FIXED_OPTIONS, *LIVE_OPTIONS, *INSTANCE_OPTIONS})
        options["spec"] = repr(self.resolved.spec)  # config.json may have changed between being parsed and being hashed
        options["chat_template"] = self.resolved.chat_template  # compare its text, not its path
        options["engine"] = self.backend.version_options()
        return options


def pin_revision(config: DeploymentConfig) -> DeploymentConfig:
    """Resolves a hub model's revision to a commit, so that every node and every restart loads the same files."""
    if config.model is None:
        return config
    return config.model_copy(update={"revision": resolve_commit(config.model, config.revision)})


def _without(options: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _explicit_config(resolved: ResolvedConfig) -> DeploymentConfig:
    """Sets served_model_name explicitly, so that clients can keep using it after `apply --model`."""
    names = {"model": resolved.model_location, "served_model_name": resolved.served_model_name}
    return resolved.config.model_copy(update={key: name or None for key, name in names.items()})


def _check_fixed_options(present: DeploymentConfig, wanted: DeploymentConfig) -> None:
    flags = [flag_name((name,)) for name in FIXED_OPTIONS if getattr(present, name) != getattr(wanted, name)]
    if flags:
        raise Refused(f"{' and '.join(flags)} cannot change while a deployment runs. Launch another for that.")
    if bool(present.ssl_certfile) != bool(wanted.ssl_certfile):
        raise Refused("TLS cannot be turned on or off while a deployment runs. Launch another for that.")


def _flatten(target: Target) -> dict[str, Any]:
    """The effective options, by their keys in a config file."""
    config = _explicit_config(target.resolved)
    max_model_len = config.max_model_len or target.resolved.max_model_len
    return flat_settings(config) | {"max_model_len": max_model_len}


def _without_secrets(change: OptionChange) -> OptionChange:
    old, new = public_value(change.name, change.old), public_value(change.name, change.new)
    if change.name == "api_key" and change.old and change.new:  # the counts alone would not show a rotation
        new += f" ({len(set(change.new) - set(change.old))} new)"
    elif change.name == "admin_key" and old == new:
        new += " (1 new)"
    return OptionChange(change.name, old, new)
