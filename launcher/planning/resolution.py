"""Decides what the config leaves open, in this order: hardware, model, engine, placement, context length."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from disagg.checkpoint.hub import absolute_location
from disagg.models.base import ModelConfig
from disagg.settings import Dtype, EngineSettings
from launcher.config.access import KEY_VARIABLE, check_tls_files
from launcher.config.deployment import DeploymentConfig, RoleConfig
from launcher.network import is_loopback
from launcher.planning.engines import (
    EngineName,
    check_installed,
    check_kernels,
    check_parsers,
    check_vllm_options,
    check_vllm_placement,
    choose_engine,
    engine_notes,
)
from launcher.planning.hardware import check_host_caches, find_hardware
from launcher.planning.memory import RankFootprint
from launcher.planning.model import ModelInfo, check_parallelism, inspect_model
from launcher.planning.sizing import ModelSizer, section_settings
from launcher.text import DUMMY_WEIGHTS_NOTE
from topology.errors import Refused
from topology.inventory import Inventory
from topology.plan import DeploymentPlan, Device, InstancePlan, Requirements, Section
from topology.planner import plan_deployment


@dataclass(frozen=True)
class ResolvedConfig:
    """The user's config, and everything that was decided from it."""

    config: DeploymentConfig
    engine: EngineName
    engine_reason: str
    device: Device
    dtype: Dtype  # the built-in engine's; vLLM gets config.dtype
    spec: ModelConfig | None  # None if the model could not be read, or only vLLM runs it
    max_model_len: int  # 0 if unknown; a launch of the built-in engine always knows it
    inventory: Inventory
    requirements: Requirements
    plan: DeploymentPlan
    notes: tuple[str, ...]  # for stderr; they include the plan's notes
    footprints: Mapping[Section, RankFootprint]  # of the roles whose size is known
    vllm_fits_context: bool  # vLLM is to shorten max_model_len to what its KV cache holds

    @property
    def served_model_name(self) -> str:
        return self.config.served_model_name or self.config.model or ""

    @property
    def model_location(self) -> str:
        """A hub name or an absolute path."""
        return absolute_location(self.config.model) if self.config.model else ""

    def role_config(self, instance: InstancePlan) -> RoleConfig:
        return self.config.role(instance.section)

    def engine_settings(self, instance: InstancePlan, rank: int) -> EngineSettings:
        settings = section_settings(self.config, instance.section, self.device, self.dtype, self.max_model_len)
        # NCCL can connect neither two ranks on one GPU, nor MIG slices.
        on_mig_slices = len(instance.ranks) > 1 and any(each.gpu and each.gpu.is_mig for each in instance.ranks)
        return replace(
            settings,
            memory_fraction=instance.ranks[rank].memory_fraction,
            shared_gpu=instance.repeats_a_gpu or on_mig_slices,
        )

    def plan_more(
        self,
        running: Sequence[InstancePlan],
        *,
        prefill: int = 0,
        decode: int = 0,
        names: Sequence[str] = (),
        inventory: Inventory | None = None,
    ) -> DeploymentPlan:
        """Plans that many more instances beside the running ones, and returns only the new ones, prefill first."""
        requirements = replace(
            self.requirements,
            prefill=self.requirements.prefill.with_instances(prefill),
            decode=self.requirements.decode.with_instances(decode),
        )
        plan = plan_deployment(inventory or self.inventory, requirements, running, names)
        if self.engine == "vllm":
            check_vllm_placement(plan.instances)
        check_host_caches(self.config, [*running, *plan.instances], inventory or self.inventory)
        return plan


def resolve(config: DeploymentConfig, *, trust_hardware: bool, inventory: Inventory | None = None) -> ResolvedConfig:
    """Raises Refused for whatever cannot work.

    `trust_hardware` is for plans that start nothing: the GPUs, the model and vLLM then need not be on this host.
    `inventory` is a Ray cluster's, and replaces this host's.
    """
    check_tls_files(config.ssl_certfile, config.ssl_keyfile)
    if config.require_api_key and not config.api_key and not trust_hardware:
        raise Refused(f"This deployment requires an API key, and has none. Set {KEY_VARIABLE}, or give --api-key.")
    hardware, hardware_notes = find_hardware(config, trust_hardware, inventory)
    device: Device = "cuda" if hardware.gpu_count else "cpu"
    model, model_notes = inspect_model(config, optional=trust_hardware)
    engine, engine_reason = choose_engine(config, model, device)
    model_notes += engine_notes(config, model, engine)
    dtype = _choose_dtype(config, model, device)
    check_parallelism(config, model)
    if engine == "vllm":
        check_vllm_options(config, dtype)
    else:
        check_parsers(config)
    if not trust_hardware and inventory is None:  # a cluster's nodes may have other software than this host
        check_installed(config, engine, engine_reason, device)

    # Place the ranks for the shortest context that is acceptable, then see how long a context their caches hold.
    sizer = ModelSizer(config, model, engine, device, dtype)
    plan = sizer.place(hardware)
    if engine == "vllm":
        check_vllm_placement(plan.instances)
    elif model.spec:
        check_kernels(plan.instances, sizer.settings, model.head_dim)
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
    )


def safety_notes(config: DeploymentConfig) -> list[str]:
    notes = [DUMMY_WEIGHTS_NOTE] if config.has_dummy_weights else []
    if not is_loopback(config.host):
        if not config.api_key and not config.require_api_key:
            notes.append(f"Whoever can reach {config.host} can use this API. Guard it with --api-key.")
        if not config.ssl_certfile:
            notes.append(
                f"The API on {config.host} has no TLS, so prompts and keys cross the network in the clear. "
                "Give --ssl-certfile and --ssl-keyfile."
            )
    return notes


def _choose_dtype(config: DeploymentConfig, model: ModelInfo, device: Device) -> Dtype:
    if config.dtype != "auto":
        return config.dtype
    if device == "cpu":
        return "float32"
    checkpoint_dtype = model.hf_config.get("dtype") or model.hf_config.get("torch_dtype")
    overflows_float16 = model.spec is not None and model.spec.overflows_float16
    return "float16" if checkpoint_dtype == "float16" and not overflows_float16 else "bfloat16"
