"""Makes the choices in order: hardware, model, engine, placement, context length."""

from launcher.config.schema import SECTIONS, DeploymentConfig
from launcher.planning.blueprint import Blueprint
from launcher.planning.defaults import Device, choose_dtype, section_settings
from launcher.planning.engine_choice import Engine, check_installed, choose_engine
from launcher.planning.hardware import find_hardware
from launcher.planning.model import ModelFacts, check_model, inspect_model
from launcher.planning.sizing import SHORTEST_DEFAULT, fit_max_model_len, native_need, vllm_need
from launcher.vllm.refusals import check_options, check_placement
from topology.inventory import Inventory
from topology.planner import plan_deployment
from topology.wishes import Wish, Wishes


def resolve(config: DeploymentConfig, *, trust_hardware: bool, inventory: Inventory | None = None) -> Blueprint:
    """Raises Refused for whatever cannot work.

    `trust_hardware` is for plans that start nothing: GPUs, the model and vLLM then need not be here.
    `inventory` is a Ray cluster's, and replaces this host's.
    """
    hardware, hardware_notes = find_hardware(config, trust_hardware, inventory)
    device: Device = "cuda" if hardware.gpu_count else "cpu"
    model, model_notes = inspect_model(config.model, optional=trust_hardware)
    engine, reason = choose_engine(config, model, device)
    dtype = choose_dtype(config, model, device)
    check_model(config, model)
    if engine == "vllm":
        check_options(config, dtype)
    if not trust_hardware and inventory is None:  # a cluster's nodes may have other software than this host
        check_installed(config, engine, reason, device)

    length = config.max_model_len or model.max_positions or 0
    shortest = config.max_model_len or min(length, SHORTEST_DEFAULT)
    plan = plan_deployment(hardware, _wishes(config, model, engine, device, shortest))
    length_notes: list[str] = []
    if engine == "native" and model.spec:
        settings = {section: section_settings(config, section, device, dtype, length) for section in SECTIONS}
        length, length_notes = fit_max_model_len(model.spec, settings, plan, config.max_model_len)
    if engine == "vllm":
        check_placement(plan.instances)

    wishes = _wishes(config, model, engine, device, length)  # instances added later must hold the chosen length
    notes = (*hardware_notes, *model_notes, *plan.notes, *length_notes)
    return Blueprint(config, engine, reason, device, dtype, model.spec, length, hardware, wishes, plan, notes)


def _wishes(config: DeploymentConfig, model: ModelFacts, engine: Engine, device: Device, length: int) -> Wishes:
    wishes = []
    for section in SECTIONS:
        role, need = config.role(section), None
        if model.spec:
            settings = section_settings(config, section, device, choose_dtype(config, model, device), length)
            need = native_need(model.spec, settings) if engine == "native" else vllm_need(model.spec, settings, role)
        wishes.append(Wish(section, role.instances, role.tp, role.dp, role.pp, role.gpus, need, model.valid_tps))
    return Wishes(wishes[0], wishes[1], device, config.colocated, config.share_gpus, config.gpu_memory_utilization)
