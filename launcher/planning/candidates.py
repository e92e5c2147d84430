"""Candidate config changes for a deployment that does not fit. remedies.py tests each before it is suggested."""

from collections.abc import Iterable, Iterator

from launcher.config.deployment import SECTIONS, DeploymentConfig, RoleConfig
from launcher.config.parsing import write_size
from launcher.planning.model import ModelInfo
from launcher.planning.remedies import Change, Fixable, Ladder, for_both_roles, merge_changes
from topology.errors import DoesNotFit, NotEnoughGpus
from topology.inventory import GIB, MIB, Inventory
from topology.plan import Section

COMMON_TPS = (1, 2, 4, 8, 16, 32)  # for a model whose heads are unknown
COMMON_GPU_MEMORY = (80 * GIB, 140 * GIB, 180 * GIB, 268 * GIB)  # H100, H200, B200 and B300
WIDER_BY = (2, 4, 8)  # PP or DP sizes to try, for a model that is too large for TP alone
NODE_GPUS = 8
HIGHEST_UTILIZATION = 0.95
NO_REMEDY = "No layout that was tried fits. Use a smaller model, or larger GPUs."


def capacity_refusal(
    error: DoesNotFit, config: DeploymentConfig, model: ModelInfo, hardware: Inventory, advice: Iterable[str] = ()
) -> Fixable:
    """Adds candidate fixes to a DoesNotFit. With only --gpu-memory given, a layout may use any number of GPUs."""
    layouts = larger_layouts(config, model)
    if isinstance(error, NotEnoughGpus):
        here = [*_smaller_layouts(config, model, hardware.gpu_count), [{"share_gpus": True}]]
        here += [] if hardware.gpu_count > 1 else [[{"device": "cpu"}]]
    else:
        has_any_number = config.share_gpus or (config.gpu_memory and not config.num_gpus)
        here = [[each for each in layouts if has_any_number or _total_ranks(config, each) <= hardware.gpu_count]]
        here += [*_smaller_needs(config, model, on_gpus=bool(hardware.gpu_count)), [_one_of_each(config)]]
    if all(config.role(section).instances for section in SECTIONS):
        here.append(_one_instance(config, model, hardware.gpu_count))

    sizes = [each.gpu.memory_total or 0 for each in hardware.all_gpus()]
    present = min(sizes, default=0)
    memories = ([present] if sizes else []) + [size for size in COMMON_GPU_MEMORY if size > 1.1 * present]
    elsewhere = [[_on_gpus(config, layout, size) for layout in ({}, *layouts)] for size in memories]
    cause = " ".join([str(error), *(() if isinstance(error, NotEnoughGpus) else advice)])
    return Fixable(cause, here, NO_REMEDY, elsewhere=elsewhere, is_capacity=True)


def other_tps(config: DeploymentConfig, model: ModelInfo, section: Section) -> list[Ladder]:
    """The valid TP sizes below and above the role's own, nearest first. Roles with equal TP change together."""
    own = config.role(section).tp
    alike = [each for each in _sections_in_use(config) if config.role(each).tp == own]
    tps = model.valid_tps or COMMON_TPS
    ladders = ([tp for tp in reversed(tps) if tp < own], [tp for tp in tps if tp > own])
    return [[{str(each): {"tp": tp} for each in alike} for tp in ladder] for ladder in ladders]


def larger_layouts(config: DeploymentConfig, model: ModelInfo) -> list[Change]:
    """Layouts with larger instances, smallest first: more TP, or also PP for prefill and EP for decode."""
    roles = {section: config.role(section) for section in _sections_in_use(config)}
    tps = [tp for tp in model.valid_tps or COMMON_TPS if tp <= COMMON_TPS[-1]]
    layouts: list[Change] = []
    if config.expert_parallel:  # keep to the kind of layout that was asked for
        for factor in WIDER_BY[:2]:
            layouts.append({section: {"dp": role.dp * factor} for section, role in roles.items() if role.dp > 1})
    layouts += [{section: {"tp": tp} for section, role in roles.items() if role.tp < tp} for tp in tps]
    if model.has_experts:
        for tp in [tp for tp in reversed(tps) if tp <= NODE_GPUS][:2]:
            for factor in WIDER_BY:
                wider = {"prefill": {"tp": tp, "pp": factor, "dp": 1}, "decode": {"tp": tp, "dp": factor}}
                layouts.append({section: wider[section] for section in roles} | {"expert_parallel": True})
    changes = filter(None, (_only_new(config, layout) for layout in layouts))
    return sorted(changes, key=lambda change: _total_ranks(config, change))


def _smaller_layouts(config: DeploymentConfig, model: ModelInfo, num_gpus: int) -> Iterator[Ladder]:
    roles = {section: config.role(section) for section in SECTIONS}
    if config.colocated and all(role.instances for role in roles.values()):  # either section alone can serve
        kept, dropped = SECTIONS if roles["prefill"].world_size >= roles["decode"].world_size else SECTIONS[::-1]
        yield [{dropped: {"instances": 0}}, {kept: {"instances": 0}}]
    ladder: list[Change] = []
    while len(ladder) < 8 and (shrinkable := [each for each in roles if _num_ranks(roles[each]) > 1]):
        # Prefer fewer instances to smaller ones, which may not hold the model.
        section = max(shrinkable, key=lambda each: (roles[each].instances > 1, _num_ranks(roles[each])))
        roles[section] = _shrunk(roles[section], model)
        if sum(map(_num_ranks, roles.values())) <= num_gpus:
            shape = {"instances", "tp", "dp", "pp"}
            ladder.append(_only_new(config, {name: role.model_dump(include=shape) for name, role in roles.items()}))
    yield ladder


def _shrunk(role: RoleConfig, model: ModelInfo) -> RoleConfig:
    if role.instances > 1:  # larger steps keep this quick for a huge deployment
        return role.model_copy(update={"instances": role.instances - max(1, role.instances // 16)})
    if role.dp > 1 or role.pp > 1:
        return role.model_copy(update={"dp": max(1, role.dp // 2), "pp": max(1, role.pp // 2)})
    return role.model_copy(update={"tp": max((tp for tp in model.valid_tps if tp < role.tp), default=role.tp // 2)})


def _smaller_needs(config: DeploymentConfig, model: ModelInfo, on_gpus: bool) -> Iterator[Ladder]:
    """Changes that need less memory with the same layout."""
    roles = [config.role(section) for section in _sections_in_use(config)]
    if model.has_experts and not config.expert_parallel and any(role.dp > 1 for role in roles):
        yield [{"expert_parallel": True}]
    if step_tokens := max(role.max_num_batched_tokens or 0 for role in roles):
        yield [{"max_num_batched_tokens": tokens} for tokens in _halves(step_tokens, 512)]
    if config.max_model_len:
        yield [{"max_model_len": tokens} for tokens in _halves(config.max_model_len, 1024)]
    if kv_bytes := max(role.kv_cache_memory or (0 if on_gpus else GIB) for role in roles):
        yield [for_both_roles("kv_cache_memory", write_size(size * MIB)) for size in _halves(kv_bytes // MIB, 128)]
    if on_gpus:
        higher = [each for each in (0.9, HIGHEST_UTILIZATION) if each > config.gpu_memory_utilization]
        yield [{"gpu_memory_utilization": each} for each in higher]
    if config.dtype == "float32" or (config.dtype == "auto" and not on_gpus):
        yield [{"dtype": "bfloat16"}]
    if not config.quantization and not model.quantization_config:
        yield [{"quantization": "fp8"}]


def _one_of_each(config: DeploymentConfig) -> Change:
    return {section: {"instances": 1} for section in SECTIONS if config.role(section).instances > 1}


def _one_instance(config: DeploymentConfig, model: ModelInfo, num_gpus: int) -> Ladder:
    """If two copies of the weights do not fit, one colocated instance may."""
    own = config.prefill
    alone = {"colocated": True, "prefill": {"instances": 1}, "decode": {"instances": 0}}
    tps = [own.tp, *(tp for tp in model.valid_tps or COMMON_TPS if own.tp < tp <= num_gpus)]
    return [_only_new(config, merge_changes(alone, {"prefill": {"tp": tp}})) for tp in tps]


def _on_gpus(config: DeploymentConfig, layout: Change, gpu_memory: int) -> Change:
    """The layout, plus options that describe as many GPUs as it needs. `gpu_memory` is 0 if it is not known."""
    hardware: Change = {"num_gpus": _total_ranks(config, layout)}
    if gpu_memory:
        hardware["gpu_memory"] = write_size(gpu_memory // MIB * MIB)
    if config.device == "cpu":
        hardware["device"] = "cuda"
    return hardware | layout


def _only_new(config: DeploymentConfig, change: Change) -> Change:
    """Drops the values that the config already has."""
    new = {}
    for name, value in change.items():
        present = getattr(config, name)
        if isinstance(value, dict):
            if differing := {key: each for key, each in value.items() if getattr(present, key) != each}:
                new[name] = differing
        elif value != present:
            new[name] = value
    return new


def _halves(value: int, least: int) -> list[int]:
    """The powers of two below the value, largest first."""
    return [1 << power for power in reversed(range((value - 1).bit_length())) if 1 << power >= least][:10]


def _sections_in_use(config: DeploymentConfig) -> list[Section]:
    return [section for section in SECTIONS if config.role(section).instances]


def _total_ranks(config: DeploymentConfig, layout: Change) -> int:
    return sum(_num_ranks(config.role(section).model_copy(update=layout.get(section))) for section in SECTIONS)


def _num_ranks(role: RoleConfig) -> int:
    return role.instances * role.world_size
