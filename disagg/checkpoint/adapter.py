"""Reads a LoRA adapter in PEFT's format, and checks that a model can apply it exactly. It needs no torch.

The file is read once, so the bytes that were checked and hashed are those that every rank gets.
"""

import math
import os
import re
from collections.abc import Mapping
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
# Options that concern only training, or that the tensors' names repeat. Any other that is set changes the equations.
HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "revision", "inference_mode", "lora_dropout", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("megatron_config", "megatron_core", "qalora_group_size", "eva_config", "fan_in_fan_out"),
}
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others also change the base model's weights
# What a quantized copy of a model adds to its name.
QUANTIZED_WORDS = re.compile(r"meta|unsloth|bnb|awq|gptq|dynamic|quantized|bf16|fp\d+|mxfp4|int\d|\dbit|w\da\d+")


class LoraModule(NamedTuple):
    a_name: str
    b_name: str
    shape: tuple[int, int]  # of the matrix that it changes
    rank: int
    scale: float
    largest: float  # of its numbers, with B scaled


class Adapter(NamedTuple):
    digest: str  # of all that its answers depend on
    data: bytes  # a safetensors file
    modules: dict[str, LoraModule]  # by the name of the model's module
    base_model: str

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
    modules = {}
    for name in sorted(tensors):
        if not (found := TENSOR_NAME.fullmatch(name)):
            raise Refused(f"it has the tensor {name}. Only the lora_A and lora_B of linear layers can be applied.")
        if (module := usual_name(f"{found['module']}.weight").removesuffix(".weight")) not in modules:
            modules[module] = _read_module(found["module"], tensors, config)
    if not modules:
        raise Refused(f"its {WEIGHTS} has no tensors.")
    scales = [(name, module.scale) for name, module in modules.items()]
    digest = sha256(sha256(data).digest() + repr(scales).encode()).hexdigest()
    return Adapter(digest, data, modules, config.base_model_name_or_path or "")


def check_adapter(adapter: Adapter, model_name: str, shapes: Mapping[str, tuple[int, ...]], dtype: str) -> None:
    """`shapes` has the whole shape of each of the model's matrices that takes adapters."""
    for name, module in adapter.modules.items():
        if name not in shapes:
            raise Refused(
                f"it changes {name}, which is not an attention or dense MLP projection that this model can adapt."
            )
        if module.shape != shapes[name]:
            raise Refused(f"it belongs to another model: its {name} is {module.shape}, not {shapes[name]}.")
        if dtype == "float16" and module.largest > float(np.finfo(np.float16).max):
            raise Refused(f"its {name} overflows float16. Use --dtype bfloat16.")
    base, served = _hub_words(adapter.base_model), _hub_words(model_name)
    if base and served and base != served:
        raise Refused(
            f"it belongs to {adapter.base_model}, not {model_name}. If those are the same weights, remove "
            f"base_model_name_or_path from its {CONFIG}."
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
    return LoraModule(names[0], names[1], (b[0], a[1]), rank, scale, max(magnitudes))


def _largest(name: str, tensor: Mapping[str, Any]) -> float:
    """The largest magnitude, or NaN if there is one."""
    if tensor["dtype"] == "BF16":  # the upper half of a float32
        numbers = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
    elif tensor["dtype"] in ("F16", "F32"):
        numbers = np.frombuffer(tensor["data"], "<f2" if tensor["dtype"] == "F16" else "<f4")
    else:
        raise Refused(f"its {name} is {tensor['dtype']}, not F32, F16 or BF16.")
    return float(np.abs(numbers).max(initial=0))
