"""Everything that is decided about a deployment before it starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from disagg.checkpoint.spec import ModelSpec
from disagg.settings import Dtype, EngineSettings
from launcher.config.schema import DeploymentConfig, RoleConfig
from launcher.planning.defaults import Device, section_settings
from launcher.planning.engine_choice import Engine
from launcher.vllm.refusals import check_placement
from topology.inventory import Inventory
from topology.plan import DeploymentPlan, InstancePlan
from topology.planner import plan_deployment
from topology.wishes import Wishes


@dataclass(frozen=True)
class Blueprint:
    config: DeploymentConfig
    engine: Engine
    engine_reason: str
    device: Device
    dtype: Dtype  # the built-in engine's; vLLM gets config.dtype
    spec: ModelSpec | None  # None if the model is unread, or one that only vLLM runs
    max_model_len: int  # 0 if unknown, which it never is at a launch of the built-in engine
    inventory: Inventory
    wishes: Wishes
    plan: DeploymentPlan
    notes: tuple[str, ...]  # for stderr; the plan's are among them

    @property
    def served_model_name(self) -> str:
        return self.config.served_model_name or self.config.model or ""

    @property
    def model_location(self) -> str:
        """As any node can find it."""
        model = self.config.model or ""
        return str(folder.absolute()) if model and (folder := Path(model).expanduser()).is_dir() else model

    def role_config(self, instance: InstancePlan) -> RoleConfig:
        return self.config.role(instance.section)

    def engine_settings(self, instance: InstancePlan, rank: int) -> EngineSettings:
        settings = section_settings(self.config, instance.section, self.device, self.dtype, self.max_model_len)
        # NCCL joins MIG slices no more than it joins two ranks on one GPU.
        on_slices = len(instance.ranks) > 1 and any(each.gpu and each.gpu.is_mig for each in instance.ranks)
        fraction = instance.ranks[rank].memory_fraction
        return replace(settings, memory_fraction=fraction, shared_gpu=instance.repeats_a_gpu or on_slices)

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
        wishes = replace(
            self.wishes,
            prefill=replace(self.wishes.prefill, instances=prefill),
            decode=replace(self.wishes.decode, instances=decode),
        )
        plan = plan_deployment(inventory or self.inventory, wishes, running, names)
        if self.engine == "vllm":
            check_placement(plan.instances)
        return plan
