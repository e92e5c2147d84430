"""Reads a LoRA adapter in PEFT's format, and checks that a model can apply it exactly. It needs no torch.

The file is read once, so the bytes that were checked and hashed are those that every rank gets.
"""

import math
import os
import re
from collections.abc import Collection, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import safetensors
from pydantic import BaseModel, Field, FiniteFloat, StringConstraints, ValidationError

from disagg.checkpoint.headers import usual_name
from disagg.checkpoint.hub import read_optional_json
from topology.errors import Refused
from topology.inventory import GIB, format_size

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
MAX_BYTES = 4 * GIB
TENSOR_NAME = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<matrix>[AB])\.weight")
# Options that concern only training. Any other that is set changes the equations.
HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "revision", "inference_mode", "lora_dropout", "runtime_config"),
    *("megatron_config", "megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"),
    *("layers_pattern", "fan_in_fan_out"),  # PEFT itself ignores the last for linear layers
}
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others also change the base model's weights
# What a quantized copy of a model adds to its name.
QUANTIZED_WORDS = re.compile(r"meta|unsloth|bnb|awq|gptq|dynamic|quantized|bf16|fp\d+|mxfp4|int\d|\dbit|w\da\d+")


class LoraModule(NamedTuple):
    stored_name: str  # PEFT's name for it, with a multimodal wrapper's levels
    shape: tuple[int, int]  # of the matrix that it changes
    rank: int
    scale: float
    largest: float  # of its numbers, with B scaled
    is_zero: bool  # B is zero, as PEFT initializes it, so the module changes nothing

    def tensor_name(self, matrix: str) -> str:
        return f"base_model.model.{self.stored_name}.lora_{matrix}.weight"


class Targets(NamedTuple):
    """PEFT's choice of the modules to adapt. Each of the first two is a regex, or a list of names' ends."""

    modules: str | list[str] | None = None
    excluded: str | list[str] | None = None
    layers: int | list[int] | None = None

    def include(self, module: str) -> bool:
        if self.excluded and _matches(self.excluded, module):
            return False
        if isinstance(self.modules, str):
            return self.modules.lower() == "all-linear" or _matches(self.modules, module)
        layers = [self.layers] if isinstance(self.layers, int) else self.layers
        in_layers = not layers or any(f".layers.{index}." in module for index in layers)
        return not self.modules or module in self.modules or (_matches(self.modules, module) and in_layers)


def _matches(choice: str | list[str], module: str) -> bool:
    if isinstance(choice, str):
        return bool(re.fullmatch(choice, module))
    return any(f".{module}".endswith(f".{end}") for end in choice)


class Adapter(NamedTuple):
    digest: str  # of all that its answers depend on
    data: bytes  # a safetensors file
    modules: dict[str, LoraModule]  # by the name of the model's module
    base_model: str
    targets: Targets = Targets()

    @property
    def rank(self) -> int:
        return max(module.rank for module in self.modules.values())


class _Config(BaseModel, extra="allow"):
    peft_type: Annotated[str, StringConstraints(strip_whitespace=True, to_upper=True)]
    base_model_name_or_path: str | None = None
    r: int = Field(8, gt=0)
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    bias: str = "none"
    init_lora_weights: bool | str = True

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        def value(patterns: Mapping[str, Any] | None, default: Any) -> Any:
            matching = (value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", module))
            return next(matching, default)

        rank = value(self.rank_pattern, self.r)
        return rank, value(self.alpha_pattern, self.lora_alpha) / max(rank, 1) ** (0.5 if self.use_rslora else 1)


def read_adapter(folder: Path) -> Adapter:
    config, data = _read_config(folder / CONFIG), _read_weights(folder / WEIGHTS)
    try:
        tensors = dict(safetensors.deserialize(data))
    except safetensors.SafetensorError as error:
        raise Refused(f"its {WEIGHTS} is damaged ({error}). Save or copy it again.") from None
    modules: dict[str, LoraModule] = {}
    for name in sorted(tensors):
        if not (found := TENSOR_NAME.fullmatch(name)):
            raise Refused(f"it has the tensor {name}. Only the lora_A and lora_B of linear layers can be applied.")
        if (module := usual_name(f"{found['module']}.weight").removesuffix(".weight")) not in modules:
            modules[module] = _read_module(found["module"], tensors, config)
        elif modules[module].stored_name != found["module"]:
            raise Refused(f"its {modules[module].stored_name} and {found['module']} are the same module.")
    if not modules:
        raise Refused(f"its {WEIGHTS} has no tensors.")
    scales = [(name, module.scale) for name, module in modules.items()]
    digest = sha256(sha256(data).digest() + repr(scales).encode()).hexdigest()
    targets = Targets(config.target_modules, config.exclude_modules, config.layers_to_transform)
    return Adapter(digest, data, modules, config.base_model_name_or_path or "", targets)


def check_adapter(adapter: Adapter, model_name: str, shapes: Mapping[str, tuple[int, ...]], dtype: str) -> None:
    """`shapes` has the whole shape of each of the model's matrices that takes adapters."""
    for name, module in adapter.modules.items():
        if name not in shapes and module.is_zero:  # such as a vision tower's q_proj, after training on text alone
            continue
        if name not in shapes:
            raise Refused(
                f"it changes {name}, which is not an attention or dense MLP projection that this model can adapt."
            )
        if module.shape != shapes[name]:
            raise Refused(f"it belongs to another model: its {name} is {module.shape}, not {shapes[name]}.")
        if dtype == "float16" and module.largest > float(np.finfo(np.float16).max):
            raise Refused(f"its {name} overflows float16. Use --dtype bfloat16.")
    _check_targets(adapter, shapes)
    base, served = _hub_words(adapter.base_model), _hub_words(model_name)
    if base and served and base != served:
        raise Refused(
            f"it belongs to {adapter.base_model}, not {model_name}. If those are the same weights, remove "
            f"base_model_name_or_path from its {CONFIG}."
        )


def _check_targets(adapter: Adapter, adaptable: Collection[str]) -> None:
    """The tensors must be those that the config calls for. This also finds an adapter of a model with fewer layers."""
    applied = {name: module.stored_name for name, module in adapter.modules.items() if name in adaptable}
    if not applied:
        raise Refused("it changes none of this model's attention or dense MLP projections.")
    wrapper = next(iter(applied.values())).partition("layers.")[0]
    for name in adaptable:
        stored_name = applied.get(name, f"{wrapper}layers.{name.partition('layers.')[2]}")
        is_target = adapter.targets.include(stored_name)
        if name in applied and not is_target:
            raise Refused(f"it has tensors for {stored_name}, which the target_modules in its {CONFIG} leave out.")
        if is_target and name not in applied and adapter.targets.modules:
            raise Refused(
                f"it has no tensors for {stored_name}, which its target_modules include, so it is incomplete or "
                f"belongs to another model. If that is intended, add the module to exclude_modules in its {CONFIG}."
            )


def _hub_words(name: str) -> list[str]:
    """Nothing for a folder, whose name says nothing about its weights."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or os.path.isdir(name):
        return []
    return [word for word in re.split("[-_.]", name.partition("/")[2].lower()) if not QUANTIZED_WORDS.fullmatch(word)]


def _read_config(path: Path) -> _Config:
    if not path.is_file():
        raise Refused(f"{path.parent} has no {CONFIG}. Give the folder that PEFT's save_pretrained wrote.")
    try:
        config = _Config.model_validate(read_optional_json(path))
    except ValidationError as error:
        first = error.errors()[0]
        raise Refused(f"the {first['loc'][0]} in its {CONFIG} is not valid: {first['msg']}.") from None
    patterns = (config.target_modules, config.exclude_modules)
    for pattern in (each for each in patterns if isinstance(each, str)):
        try:
            re.compile(pattern)
        except re.error as error:
            raise Refused(f"the pattern {pattern!r} in its {CONFIG} is not valid: {error.msg}.") from None
    unsupported = {key: value for key, value in (config.model_extra or {}).items() if value and key not in HARMLESS}
    for key, supported in (("peft_type", ["LORA"]), ("bias", ["none"]), ("init_lora_weights", PLAIN_INITS)):
        if getattr(config, key) not in supported:
            unsupported = {key: getattr(config, key)}
    for key, value in unsupported.items():
        raise Refused(f"its {key} is {value!r}, and only plain LoRA can be applied. Merge it into the model instead.")
    return config


def _read_weights(path: Path) -> bytes:
    if not path.is_file():
        raise Refused(f"{path.parent} has no {WEIGHTS} (.bin weights are never loaded).")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise Refused(f"it has {format_size(size)}, and the limit is {format_size(MAX_BYTES)}.")
    try:
        return path.read_bytes()
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}.") from None


def _read_module(module: str, tensors: Mapping[str, Any], config: _Config) -> LoraModule:
    names = [f"base_model.model.{module}.lora_{matrix}.weight" for matrix in "AB"]
    if missing := [name for name in names if name not in tensors]:
        raise Refused(f"it lacks the tensor {missing[0]}.")
    try:
        rank, scale = config.rank_and_scale(module)
    except re.error as error:
        raise Refused(f"the pattern {error.pattern!r} in its {CONFIG} is not valid: {error.msg}.") from None
    a, b = (tuple(tensors[name]["shape"]) for name in names)
    if not len(a) == len(b) == 2 or not a[0] == b[1] == rank:
        raise Refused(f"its {CONFIG} gives {module} rank {rank}, but its A is {a} and its B is {b}.")
    magnitudes = _largest(names[0], tensors[names[0]]), _largest(names[1], tensors[names[1]]) * abs(scale)
    if not all(map(math.isfinite, magnitudes)):
        raise Refused(f"its {module} has a number that is NaN or infinite.")
    return LoraModule(module, (b[0], a[1]), rank, scale, max(magnitudes), is_zero=not magnitudes[1])


def _largest(name: str, tensor: Mapping[str, Any]) -> float:
    """The largest magnitude, or NaN if there is one."""
    if tensor["dtype"] == "BF16":  # the upper half of a float32
        numbers = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
    elif tensor["dtype"] in ("F16", "F32"):
        numbers = np.frombuffer(tensor["data"], "<f2" if tensor["dtype"] == "F16" else "<f4")
    else:
        raise Refused(f"its {name} is {tensor['dtype']}, not F32, F16 or BF16.")
    return float(np.abs(numbers).max(initial=0))
