"""Fills in what the config leaves open, in this order: hardware, model, engine, placement, context length."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from disagg.checkpoint.adapter import Adapter
from disagg.checkpoint.hub import absolute_location
from disagg.models.base import ConfigJson, ModelConfig
from disagg.settings import Dtype, EngineSettings
from launcher.config.access import KEY_VARIABLE, check_tls_files
from launcher.config.chat_template import read_chat_template
from launcher.config.deployment import DeploymentConfig, RoleConfig
from launcher.config.lora import lora_paths
from launcher.network import is_loopback
from launcher.planning.adapters import check_adapters, read_adapters, with_lora_defaults
from launcher.planning.candidates import capacity_refusal
from launcher.planning.collectives import check_collectives, choose_collectives
from launcher.planning.drafts import with_drafter
from launcher.planning.engines import PLANNERS, EngineName, check_parallelism, choose_engine
from launcher.planning.hardware import find_hardware
from launcher.planning.memory import RankFootprint
from launcher.planning.model import ModelInfo, inspect_model
from launcher.planning.remedies import HARDWARE_OPTIONS, Change, Fixable, RemedySearch
from launcher.planning.sizing import BatchLimits, section_settings
from launcher.planning.tiers import PoolShare, check_disk_cache, check_host_caches, pool_shares
from launcher.text import DUMMY_WEIGHTS_NOTE
from topology.errors import DoesNotFit, Refused
from topology.inventory import Inventory
from topology.plan import DeploymentPlan, Device, InstancePlan, Requirements, Section
from topology.planner import plan_deployment

TEXT_ONLY = {"vision_config": None}  # as an override, it makes the routers refuse images


@dataclass(frozen=True)
class ResolvedConfig:
    """The user's config, and everything that planning derived from it."""

    config: DeploymentConfig
    engine: EngineName
    engine_reason: str
    device: Device
    dtype: Dtype  # for the built-in engine; vLLM gets config.dtype
    spec: ModelConfig | None  # None if the model could not be read, or only vLLM runs it
    max_model_len: int  # 0 if unknown, which never happens in a launch of the built-in engine
    inventory: Inventory
    requirements: Requirements
    plan: DeploymentPlan
    notes: tuple[str, ...]  # to print on stderr, including those of `plan`
    footprints: Mapping[Section, RankFootprint]  # only for the roles whose memory use is known
    vllm_fits_context: bool  # let vLLM shorten max_model_len to what its KV cache holds
    batch_limits: Mapping[Section, BatchLimits]
    hf_overrides: ConfigJson  # with --rope-scaling merged in
    chat_template: str | None  # the text of --chat-template, read once so that all nodes and restarts agree
    default_host_cache: int  # each rank's share in bytes, for a role that sets none
    adapters: Mapping[str, Adapter] = field(default_factory=dict, repr=False)  # by name

    @property
    def served_model_name(self) -> str:
        return self.config.served_model_name or self.config.model or ""

    @property
    def model_location(self) -> str:
        """A hub name or an absolute path."""
        return absolute_location(self.config.model) if self.config.model else ""

    def role_config(self, instance: InstancePlan) -> RoleConfig:
        return self.config.role(instance.section)

    def section_settings(self, section: Section) -> EngineSettings:
        settings = section_settings(self.config, section, self.device, self.dtype, self.max_model_len)
        if self.config.role(section).host_cache_memory is None and settings.prefix_caching:
            settings = replace(settings, host_cache_bytes=self.default_host_cache)
        num_tokens, num_seqs = self.batch_limits[section]
        return replace(
            settings,
            max_num_batched_tokens=num_tokens or settings.max_num_batched_tokens,
            max_num_seqs=num_seqs or settings.max_num_seqs,
        )

    def engine_settings(self, instance: InstancePlan, rank: int) -> EngineSettings:
        return replace(
            self.section_settings(instance.section),
            memory_fraction=instance.ranks[rank].memory_fraction,
            collectives=choose_collectives(self.role_config(instance), instance),
        )

    def host_pool_shares(self, instance: InstancePlan) -> list[PoolShare]:
        """One for each of the instance's ranks, or none if it has no host cache."""
        settings = self.section_settings(instance.section)
        return pool_shares(instance, settings, self.config, self.spec) if settings.host_cache_bytes else []

    def plan_more(
        self,
        running: Sequence[InstancePlan],
        *,
        prefill: int = 0,
        decode: int = 0,
        names: Sequence[str] = (),
        inventory: Inventory | None = None,
    ) -> DeploymentPlan:
        """Places additional instances next to the running ones. Returns only the new ones, prefill first."""
        requirements = replace(
            self.requirements,
            prefill=self.requirements.prefill.with_instances(prefill),
            decode=self.requirements.decode.with_instances(decode),
        )
        try:
            plan = plan_deployment(inventory or self.inventory, requirements, running, names)
            PLANNERS[self.engine].check_placement(plan.instances)
        except DoesNotFit as error:
            raise Refused(f"{error} Ask for fewer instances, or add hardware.") from None
        check_host_caches(self.config, [*running, *plan.instances], inventory or self.inventory)
        return plan


def resolve(
    config: DeploymentConfig, *, trust_hardware: bool, inventory: Inventory | None = None, fixed: Collection[str] = ()
) -> ResolvedConfig:
    """Raises Refused if the config cannot run. The error suggests tested remedies, none of which changes `fixed`.

    `trust_hardware` is for plans that start nothing: the GPUs, the model and vLLM then need not be on this host.
    Give `inventory` to plan for a Ray cluster instead of this host.
    """
    planner = Planner(config, trust_hardware, inventory)
    try:
        return planner.plan(config)
    except Fixable as refusal:
        raise RemedySearch(config, planner.try_remedy, fixed).explain(refusal) from None


class Planner:
    """Inspects the hardware and the model's files once, and can then plan any number of layouts."""

    def __init__(self, config: DeploymentConfig, trust_hardware: bool, cluster: Inventory | None) -> None:
        check_tls_files(config.ssl_certfile, config.ssl_keyfile)
        if config.require_api_key and not config.api_key and not trust_hardware:
            raise Refused(f"This deployment requires an API key, and has none. Set {KEY_VARIABLE}, or give --api-key.")
        check_disk_cache(config, is_local=not (config.inventory or config.address))
        self._config = config
        self._trust_hardware = trust_hardware
        self._cluster = cluster
        self.hardware, self._hardware_notes = find_hardware(config, trust_hardware, cluster)
        self._chat_template = read_chat_template(config.chat_template) if config.chat_template else None
        model, notes = inspect_model(config, optional=trust_hardware)
        self.model, draft_notes = with_drafter(model, config)
        self._model_notes = notes + draft_notes
        self._adapters = read_adapters(lora_paths(config.lora_modules))

    def plan(self, config: DeploymentConfig) -> ResolvedConfig:
        """`config` must have the same model and hardware options as the one given to the constructor."""
        # A cluster's nodes may have other software than this host.
        must_be_installed = not self._trust_hardware and self._cluster is None
        return self._plan(config, *self._hardware_for(config), must_be_installed)

    def try_remedy(self, config: DeploymentConfig, change: Change) -> str:
        """Plans a changed config. Returns the remarks to show next to that remedy."""
        if change.keys() & HARDWARE_OPTIONS:
            config = config.model_copy(update={"inventory": None, "address": None})
            hardware, notes = find_hardware(config, trust_hardware=True, cluster=None)
        else:
            hardware, notes = self._hardware_for(config)
        resolved = self._plan(config, hardware, notes, must_be_installed=False)
        remarks = []
        if hardware.gpu_count > self.hardware.gpu_count and "num_gpus" not in change:
            remarks.append(f"takes {hardware.gpu_count} GPUs")
        remarks += PLANNERS[resolved.engine].check_placement(resolved.plan.instances)
        if not config.max_model_len and resolved.max_model_len < (self.model.max_positions or 0):
            remarks.append(f"with a context of {resolved.max_model_len} tokens")
        return "; ".join(remarks)

    def _hardware_for(self, config: DeploymentConfig) -> tuple[Inventory, list[str]]:
        """With --gpu-memory alone, a plan assumes as many GPUs as its layout needs."""
        is_described = config.gpu_memory and self._trust_hardware and not config.inventory and not self._cluster
        if is_described or config.device != self._config.device:
            return find_hardware(config, self._trust_hardware, self._cluster)
        return self.hardware, self._hardware_notes

    def _plan(
        self, config: DeploymentConfig, hardware: Inventory, hardware_notes: list[str], must_be_installed: bool
    ) -> ResolvedConfig:
        model, config = self.model, with_lora_defaults(config, self._adapters)
        device: Device = "cuda" if hardware.gpu_count else "cpu"
        engine, engine_reason = choose_engine(config, model, device)
        dtype = choose_dtype(config, model, device)
        check_parallelism(config, model)
        if config.max_loras and engine != "native":
            raise Refused(
                f"LoRA's options are the built-in engine's, and this would run on vLLM, because {engine_reason}. "
                "For vLLM's own LoRA, put them after `--`, with --enable-lora."
            )
        if self._adapters and model.spec:
            check_adapters(config, self._adapters, model.spec, dtype)
        model_notes = self._model_notes + PLANNERS[engine].check_options(config, model, dtype, self._chat_template)
        check_collectives(config, device)
        if must_be_installed:
            PLANNERS[engine].check_installed(config, engine_reason, device)

        # Place the ranks for the shortest acceptable context, then find the longest context that their caches hold.
        sizer = PLANNERS[engine](config, model, device, dtype)
        try:
            plan = sizer.place(hardware)
        except DoesNotFit as error:
            raise capacity_refusal(error, config, model, hardware, sizer.memory_advice()) from None
        check_host_caches(config, plan.instances, hardware)
        context = sizer.fit_context(plan)

        return ResolvedConfig(
            config=config,
            engine=engine,
            engine_reason=engine_reason,
            device=device,
            dtype=dtype,
            spec=model.spec,
            max_model_len=context.max_model_len,
            inventory=hardware,
            # Instances that are added later must hold the context that was chosen now.
            requirements=sizer.requirements(context.max_model_len),
            plan=plan,
            notes=(
                *hardware_notes,
                *model_notes,
                *sizer.notes(hardware, plan),
                *plan.notes,
                *context.notes,
                *safety_notes(config),
            ),
            footprints=sizer.footprints,
            vllm_fits_context=context.left_to_vllm,
            batch_limits={section: sizer.batch_limits(section) for section in sizer.settings},
            hf_overrides=model.overrides | (TEXT_ONLY if engine == "native" and model.no_images else {}),
            chat_template=self._chat_template,
            default_host_cache=sizer.default_host_cache(hardware, plan),
            adapters=self._adapters,
        )


def safety_notes(config: DeploymentConfig) -> list[str]:
    notes = [DUMMY_WEIGHTS_NOTE] if config.has_dummy_weights else []
    if not is_loopback(config.host):
        if not config.api_key and not config.require_api_key:
            notes.append(f"Anyone who can reach {config.host} can use this API. Protect it with --api-key.")
        if not config.ssl_certfile:
            notes.append(
                f"The API on {config.host} has no TLS, so prompts and keys cross the network in the clear. "
                "Give --ssl-certfile and --ssl-keyfile."
            )
    return notes


def choose_dtype(config: DeploymentConfig, model: ModelInfo, device: Device) -> Dtype:
    if config.dtype != "auto":
        return config.dtype
    if device == "cpu":
        return "float32"
    checkpoint_dtype = model.hf_config.get("dtype") or model.hf_config.get("torch_dtype")
    overflows_float16 = model.spec is not None and model.spec.overflows_float16
    return "float16" if checkpoint_dtype == "float16" and not overflows_float16 else "bfloat16"
