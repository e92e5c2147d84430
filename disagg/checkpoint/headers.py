"""Matches the tensors in a checkpoint's safetensors headers to those that a model's layers expect. Needs no torch.

The planner and the loader both use `StoredTensors`, so `disagg plan` rejects the checkpoints that loading would.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from disagg.layers.module import StoredKind, WantedTensor
from topology.errors import Refused

FLOATS = ("F64", "F32", "BF16", "F16")
# The safetensors dtypes accepted for each kind. Packed MXFP4 values may be I8, and scales may be E8M0.
STORED_DTYPES: dict[StoredKind, tuple[str, ...]] = {
    "float": (*FLOATS, "F8_E8M0"),
    "fp8": ("F8_E4M3",),
    "e8m0": ("U8", "I8", "F8_E8M0"),
    "uint8": ("U8", "I8", "F8_E8M0"),
    "int32": ("I32",),
    "index": ("I32", "I64"),
}
ONE_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<part>gate|up|down)_proj\.weight")
OTHER_NAMES = tuple(
    (re.compile(pattern), other)
    for pattern, other in (
        # DeepSeek-V4's checkpoints use their own names, and transformers renames a few of those again when saving.
        (r"^model\.", ""),
        (r"^model\.embed_tokens\.", "embed."),
        (r"^lm_head\.", "head."),
        (r"^model\.hc_head\.hc_", "hc_head_"),
        (r"\.attn\.kv_norm\.", ".attn.norm."),
        # Gemma 4 12B's vision embedder, as it is published.
        (r"^model\.embed_vision\.(?=patch_|pos_)", "model.vision_embedder."),
        (r"\.multimodal_embedder\.", "."),
        # EAGLE-3's authors call its only layer so.
        (r"^model\.layers\.0\.", "midlayer."),
        # transformers' name for a per-tensor fp8 scale, as in Ministral 3. Despite "inv", it multiplies the weights.
        (r"\.weight_scale$", ".weight_scale_inv"),
    )
)
# Ignoring one of these scales would give wrong weights. Activation and KV scales are safe to ignore.
WEIGHT_SCALES = {
    *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"),
    *("scale", "scales", "pre_quant_scale"),
}


class TensorHeader(NamedTuple):
    dtype: str  # such as BF16
    shape: tuple[int, ...]


class Located(NamedTuple):
    """Where the checkpoint stores a tensor that a layer expects."""

    stored_name: str
    header: TensorHeader  # of the part that `indices` select
    indices: tuple[int | slice, ...] = ()  # select one expert's matrix, if the checkpoint stacks the experts


class Mismatch(Refused):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. If config.json is wrong, correct it or give --hf-overrides. If the files are damaged, fetch "
            "them again. Otherwise the built-in engine cannot read this format, and vLLM may."
        )


class StoredTensors:
    def __init__(self, headers: Mapping[str, TensorHeader]) -> None:
        self._headers = headers
        self._stored_names = {usual_name(name): name for name in headers}

    def find(self, name: str) -> Located | None:
        """Looks up a tensor by the name that the layers use, trying its alternative names and stacked experts too."""
        stored_name = self._stored_names.get(name)
        if stored_name is None:
            others = (self._stored_names.get(pattern.sub(other, name)) for pattern, other in OTHER_NAMES)
            stored_name = next(filter(None, others), None)
        if stored_name is None:
            return self._find_stacked_expert(name)
        return Located(stored_name, self._headers[stored_name])

    def require(self, wanted: WantedTensor) -> Located:
        """Raises Mismatch unless the tensor is there, with the right shape and dtype."""
        found = self.find(wanted.source.name)
        if found is None:
            raise Mismatch(f"The checkpoint has no tensor {wanted.source.name}, which its config.json calls for")
        dtype, shape = found.header
        expected = wanted.source.checkpoint_shape
        # Tools disagree on dimensions of size 1: a scale for each row may be [rows] or [rows, 1].
        is_same_shape = shape == expected or _squeezed(shape) == _squeezed(expected)
        if not is_same_shape:
            raise Mismatch(
                f"{found.stored_name} has the shape {shape} in {dtype}, but config.json calls for {expected}"
            )
        if dtype not in STORED_DTYPES[wanted.kind]:
            raise Mismatch(f"{found.stored_name} is {dtype}, but config.json calls for {wanted.kind}")
        return found

    def check(self, wanted: Iterable[WantedTensor]) -> None:
        """Calls `require` on each tensor. Also raises if a loaded matrix has a weight scale that would be ignored."""
        read = {self.require(each).stored_name for each in wanted}
        modules = {name.rpartition(".")[0] for name in read}
        for name in sorted(self._headers.keys() - read):
            module, _, part = name.rpartition(".")
            if part in WEIGHT_SCALES and module in modules:
                raise Mismatch(f"The checkpoint has the scale {name}, which config.json does not account for")

    def _find_stacked_expert(self, name: str) -> Located | None:
        expert = ONE_EXPERT.fullmatch(name)
        if not expert:
            return None
        index, part = int(expert["index"]), expert["part"]
        stacked = self.find(f"{expert['experts']}.{'down' if part == 'down' else 'gate_up'}_proj.weight")
        if stacked is None or len(stacked.header.shape) != 3 or index >= stacked.header.shape[0]:
            return None
        _, num_rows, num_columns = stacked.header.shape
        rows = {"down": range(num_rows), "gate": range(num_rows // 2), "up": range(num_rows // 2, num_rows)}[part]
        header = TensorHeader(stacked.header.dtype, (len(rows), num_columns))
        return Located(stacked.stored_name, header, (index, slice(rows.start, rows.stop)))


def usual_name(stored_name: str) -> str:
    """Normalizes a stored name: drops a wrapper's own levels, and adds the ".weight" that stacked experts lack."""
    name = stored_name.replace("language_model.", "", 1).replace("model.text_model.", "model.", 1)
    name = name.replace("vision_tower.vision_model.", "vision_tower.", 1)
    return f"{name}.weight" if name.endswith("_proj") else name


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
