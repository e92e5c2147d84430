"""Reads a checkpoint's quantization_config: which matrices are quantized, and by which scheme."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from disagg.layers.module import Weight
from disagg.layers.quant.fp8 import Fp8Scheme, LoadTimeFp8Scheme
from disagg.layers.quant.int4 import AwqScheme, CompressedTensorsInt4Scheme, GptqScheme
from disagg.layers.quant.interface import ExpertMatrices, ExpertsMethod, LinearMethod, Matrix
from disagg.layers.quant.modelopt import SCHEMES as MODELOPT_SCHEMES
from disagg.layers.quant.modelopt import is_modelopt, modelopt_algorithms
from disagg.layers.quant.mxfp4 import Mxfp4Scheme
from disagg.layers.quant.packed import ExpandedWeight, PackedExperts, PackedLinear, QuantizationScheme
from disagg.layers.quant.patterns import ANY_MODULE, ModuleRules, containing, exactly
from disagg.layers.quant.unquantized import UnquantizedFormat
from topology.errors import Refused

Json = dict[str, Any]
MIN_GROUP_SIZE = 16


class UnknownScheme(Refused):
    """An unsupported quantization. The message completes the sentence "its weights are quantized ..."."""


@dataclass(frozen=True)
class Quantization(ModuleRules[QuantizationScheme]):
    has_stacked_experts: bool = False  # whether experts in one 3D tensor are quantized; most tools do only nn.Linear

    def scheme_of(self, name: str) -> QuantizationScheme | None:
        return self.lookup(name)


# For --quantization fp8. As vLLM does, it skips the small matrices that are most sensitive to rounding.
LOAD_TIME_FP8 = Quantization(
    ((ANY_MODULE, LoadTimeFp8Scheme()),), (r".*\.(kv_b_proj|wo_a|in_proj_(a|b|ba))$",), has_stacked_experts=True
)


@dataclass(frozen=True)
class QuantizedFormat:
    quantization: Quantization
    unquantized: UnquantizedFormat

    @property
    def column_multiple(self) -> int:
        return math.lcm(*(scheme.column_multiple for _, scheme in self.quantization.targets))

    def linear(self, matrices: Sequence[Matrix]) -> LinearMethod:
        scheme = self._common_scheme(matrices)
        return PackedLinear(scheme, matrices) if scheme else self.unquantized.linear(matrices)

    def experts(self, local_experts: range, matrices_of: Callable[[int], ExpertMatrices]) -> ExpertsMethod:
        matrices = matrices_of(0)
        is_stacked = len(matrices.gate.stored_shape) > 2
        scheme = self._common_scheme(matrices) if self.quantization.has_stacked_experts or not is_stacked else None
        if scheme:
            return PackedExperts(scheme, local_experts, matrices_of)
        return self.unquantized.experts(local_experts, matrices_of)

    def expanded(self, matrix: Matrix) -> Weight:
        scheme = self._common_scheme([matrix])
        return ExpandedWeight(scheme, matrix, self.unquantized.dtype) if scheme else self.unquantized.expanded(matrix)

    def _common_scheme(self, matrices: Iterable[Matrix]) -> QuantizationScheme | None:
        schemes = {name: self.quantization.scheme_of(name) for name in {matrix.name for matrix in matrices}}
        if len(set(schemes.values())) > 1:
            names = " and ".join(sorted(schemes))
            raise Refused(f"{names} are computed together, but are not quantized alike. Use --engine vllm.")
        return next(iter(schemes.values()))


def parse_quantization(config: Json, checkpoint_dtype: str) -> Quantization | None:
    """None if no weights are quantized, as when ModelOpt has calibrated only the KV cache."""
    method = "modelopt" if is_modelopt(config) else str(config.get("quant_method", "an unnamed method")).lower()
    parsers: dict[str, Callable[[Json], Quantization]] = {
        "fp8": _parse_fp8,
        "compressed-tensors": lambda config: _parse_compressed_tensors(config, checkpoint_dtype),
        "awq": _parse_awq,
        "gptq": _parse_gptq,
        "mxfp4": _parse_mxfp4,
        "modelopt": _parse_modelopt,
    }
    if method not in parsers:
        raise UnknownScheme(f"by {method}; supported: {', '.join(parsers)}")
    quantization = parsers[method](config)
    try:
        _ = quantization.compiled
    except re.error as error:
        raise UnknownScheme(f"with a pattern that is not valid: {error.pattern!r} ({error})") from None
    for _, scheme in quantization.targets:
        if scheme.group_size < 0 or scheme.group_size % MIN_GROUP_SIZE or scheme.block_rows < 1:
            raise UnknownScheme(f"in groups of {scheme.group_size}, which is no multiple of {MIN_GROUP_SIZE}")
    return quantization if quantization.targets else None


def _parse_fp8(config: Json) -> Quantization:
    if "e4m3" not in str(config.get("fmt", "e4m3")):
        raise UnknownScheme(f"to fp8 as {config['fmt']}, not e4m3")
    scheme = Fp8Scheme(has_one_scale=True)
    if config.get("weight_block_size"):
        rows, columns = map(int, config["weight_block_size"])
        scheme = Fp8Scheme(columns, rows, scale_suffix=".weight_scale_inv")
    return Quantization(((ANY_MODULE, scheme),), _not_converted(config))


def _parse_awq(config: Json) -> Quantization:
    layout = str(config.get("version") or config.get("format") or "gemm").lower()
    if layout != "gemm" or not config.get("zero_point", True):
        raise UnknownScheme("by a variant of awq other than gemm with zero points")
    scheme = AwqScheme(_int4_group_size(config), scale_dtype="float16", has_zeros=True)
    return Quantization(((ANY_MODULE, scheme),), _not_converted(config))


def _parse_gptq(config: Json) -> Quantization:
    zero_offsets = {"gptq": 1, "gptq_v2": 0}
    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    # In `dynamic`, a key that starts with "-:" excludes modules. Any other non-empty entry changes their settings.
    overrides = [key for key, changes in (config.get("dynamic") or {}).items() if changes or key.startswith("-:")]
    if layout not in zero_offsets:
        raise UnknownScheme(f"by gptq, in the format {layout}")
    if config.get("lm_head"):
        raise UnknownScheme("by gptq, lm_head included")
    if not all(pattern.startswith("-:") for pattern in overrides):
        raise UnknownScheme("by gptq, with other settings for some modules (dynamic)")
    group_size = _int4_group_size(config)
    scheme = GptqScheme(
        group_size,
        scale_dtype="float16",
        has_zeros=not config.get("sym", True),
        has_group_index=bool(config.get("desc_act") and group_size),
        zero_offset=zero_offsets[layout],
    )
    listed = [name for names in config.get("modules_in_block_to_quantize") or () for name in names]
    targets = tuple((pattern, scheme) for pattern in containing(listed) or [ANY_MODULE])
    return Quantization(targets, (*_not_converted(config), *(pattern.removeprefix("-:") for pattern in overrides)))


def _parse_mxfp4(config: Json) -> Quantization:
    targets = tuple((pattern, Mxfp4Scheme()) for pattern in containing(["experts"]))
    return Quantization(targets, _not_converted(config), has_stacked_experts=True)


def _parse_modelopt(config: Json) -> Quantization:
    rules = modelopt_algorithms(config)
    for _, algorithm in rules.targets:
        if algorithm not in MODELOPT_SCHEMES:
            raise UnknownScheme(f"by ModelOpt to {algorithm}; supported: {', '.join(MODELOPT_SCHEMES)}")
    if config.get("quant_method") == "fp8" and config.get("weight_block_size"):
        return _parse_fp8(config)
    return Quantization(tuple((pattern, MODELOPT_SCHEMES[each]) for pattern, each in rules.targets), rules.ignored)


def _parse_compressed_tensors(config: Json, checkpoint_dtype: str) -> Quantization:
    if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnknownScheme("by compressed-tensors, with sparsity or transforms")

    rules = compressed_tensors_groups(config)
    targets = []
    for pattern, group in rules.targets:
        layout = group.get("format") or config.get("format")
        targets.append((pattern, _compressed_tensors_scheme(group["weights"] or {}, layout, checkpoint_dtype)))
    return Quantization(tuple(targets), rules.ignored)


def compressed_tensors_groups(config: Json) -> ModuleRules[Json]:
    """Maps each quantized module to its entry in config_groups. Targets by name take precedence over "Linear"."""

    def patterns(entries: Sequence[str]) -> tuple[str, ...]:
        expressions = (entry.removeprefix("re:") for entry in entries if entry.startswith("re:"))
        return (*exactly(entry for entry in entries if not entry.startswith("re:")), *expressions)

    by_name, by_class = [], []
    for group in (config.get("config_groups") or {}).values():
        by_name += [(each, group) for each in patterns([entry for entry in group["targets"] if entry != "Linear"])]
        by_class += [(ANY_MODULE, group)] * ("Linear" in group["targets"])
    return ModuleRules((*by_name, *by_class), patterns(config.get("ignore") or ()))


def _compressed_tensors_scheme(weights: Json, layout: str | None, checkpoint_dtype: str) -> QuantizationScheme:
    number = f"{weights.get('type')}{weights.get('num_bits')}"
    strategy = weights.get("strategy")
    is_symmetric = weights.get("symmetric", True)
    if number == "float8" and layout in ("float-quantized", "naive-quantized") and is_symmetric:
        if strategy == "block":
            rows, columns = map(int, weights["block_structure"])
            return Fp8Scheme(columns, rows)
        if strategy in ("tensor", "channel"):
            return Fp8Scheme(has_one_scale=strategy == "tensor")
    if number == "int4" and layout == "pack-quantized" and strategy in ("group", "channel"):
        return CompressedTensorsInt4Scheme(
            group_size=int(weights["group_size"]) if strategy == "group" else 0,
            scale_dtype=checkpoint_dtype,
            has_zeros=not is_symmetric,
            has_group_index=weights.get("actorder") in (True, "group", "dynamic"),
        )
    raise UnknownScheme(f"by compressed-tensors to {number} by {strategy} ({layout}); supported: float8 and int4")


def _int4_group_size(config: Json) -> int:
    if int(config.get("bits", 4)) != 4:
        raise UnknownScheme(f"by {config['quant_method']} to {config['bits']} bits, not 4")
    return max(0, int(config.get("group_size", 128)))  # -1 in the config, and 0 here, mean per-channel scales


def _not_converted(config: Json) -> tuple[str, ...]:
    return containing(config.get("modules_to_not_convert") or config.get("ignored_layers") or ())
