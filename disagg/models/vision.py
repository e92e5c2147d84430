"""Each family's vision tower as plain data: its sizes, its tensors and its tokens. `runner/vision/` runs it.

The towers are transformers' own modules. Their tensors are listed here, so that the planner can size and check them
without torch, and so that they load like any other weights.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from disagg.images import CHANNELS, TowerShape
from disagg.layers.module import Module, TensorSlice, Weight

Json = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]
Family = Literal["smolvlm", "qwen3.5", "gemma3", "gemma4", "gemma4-unified"]

QWEN_MAX_TOKENS = 16384  # the limit in its published processors
GEMMA4_MAX_TOKENS = 1120  # the largest budget that its processor accepts
SIGLIP = dict(hidden_size=768, intermediate_size=3072, num_hidden_layers=12, image_size=224, patch_size=16)
GEMMA4_PATCHES = dict(patch_size=16, pooling_kernel_size=3)


class ImageTokens(NamedTuple):
    """Token ids."""

    slot: int  # each of these gets an embedding from the tower
    start: int | None = None  # before an image
    end: int | None = None


@dataclass(frozen=True)
class VisionConfig:
    family: Family
    shape: TowerShape
    tokens: ImageTokens
    sizes: Json  # config.json's vision_config, with the defaults that we read and the projector's sizes
    tensors: Shapes = field(repr=False)  # by their names below `model.`
    lookup_token: int | None = None  # per-layer embeddings look this up in place of an image's tokens

    @property
    def has_mrope(self) -> bool:
        """Whether an image's tokens have the RoPE positions of their row and column."""
        return self.family == "qwen3.5"


class TowerWeights(Module):
    """Every TP rank has the whole tower, which is never quantized."""

    def __init__(self, config: VisionConfig, dtype: str) -> None:
        self.by_name = {
            name: Weight([TensorSlice(f"model.{name}", shape)], dtype) for name, shape in config.tensors.items()
        }


def parse_vision(config: Json, text_config: Json) -> VisionConfig | None:
    """None if the model has no vision tower that we can run. `text_config` has the family's defaults filled in."""
    parse = _PARSERS.get(str(config["architectures"][0]).removesuffix("ForConditionalGeneration"))
    return parse(config, text_config) if parse and config.get("vision_config") is not None else None


def _linear(name: str, rows: int, *columns: int) -> Shapes:
    """With a bias. A layer norm is one with no columns."""
    return {f"{name}.weight": (rows, *columns), f"{name}.bias": (rows,)}


def _siglip(name: str, sizes: Json, num_tokens: int, is_bidirectional: bool) -> tuple[TowerShape, Shapes]:
    width, mlp_width, patch = sizes["hidden_size"], sizes["intermediate_size"], sizes["patch_size"]
    num_patches = (sizes["image_size"] // patch) ** 2
    tensors = _linear(f"{name}.embeddings.patch_embedding", width, CHANNELS, patch, patch)
    tensors[f"{name}.embeddings.position_embedding.weight"] = (num_patches, width)
    for index in range(sizes["num_hidden_layers"]):
        layer = f"{name}.encoder.layers.{index}"
        for part in ("q", "k", "v", "out"):
            tensors |= _linear(f"{layer}.self_attn.{part}_proj", width, width)
        tensors |= _linear(f"{layer}.layer_norm1", width) | _linear(f"{layer}.layer_norm2", width)
        tensors |= _linear(f"{layer}.mlp.fc1", mlp_width, width) | _linear(f"{layer}.mlp.fc2", width, mlp_width)
    tensors |= _linear(f"{name}.post_layernorm", width)
    counts = (num_patches // num_tokens, num_tokens)
    return TowerShape(sizes["num_hidden_layers"], width, mlp_width, patch, *counts, is_bidirectional), tensors


def _smolvlm(config: Json, text: Json) -> VisionConfig:
    factor = config.get("scale_factor", 2)
    sizes = SIGLIP | dict(hidden_size=1152, patch_size=32, scale_factor=factor) | config["vision_config"]
    num_tokens = (sizes["image_size"] // sizes["patch_size"] // factor) ** 2
    shape, tensors = _siglip("vision_model", sizes, num_tokens, is_bidirectional=False)
    tensors["connector.modality_projection.proj.weight"] = (text["hidden_size"], shape.width * factor**2)
    return VisionConfig("smolvlm", shape, ImageTokens(config.get("image_token_id", 128257)), sizes, tensors)


def _gemma3(config: Json, text: Json) -> VisionConfig:
    sizes = SIGLIP | config["vision_config"] | dict(vision_use_head=False)
    shape, tensors = _siglip("vision_tower", sizes, config.get("mm_tokens_per_image", 256), is_bidirectional=True)
    tensors["multi_modal_projector.mm_soft_emb_norm.weight"] = (shape.width,)
    tensors["multi_modal_projector.mm_input_projection_weight"] = (shape.width, text["hidden_size"])
    defaults = dict(image=262144, boi=255999, eoi=256000)
    ids = (
        int(config.get(f"{name}_token_index") or config.get(f"{name}_token_id", id)) for name, id in defaults.items()
    )
    return VisionConfig("gemma3", shape, ImageTokens(*ids), sizes, tensors)


def _qwen(config: Json, text: Json) -> VisionConfig | None:
    sizes = dict(depth=27, hidden_size=1152, intermediate_size=4304, patch_size=16, spatial_merge_size=2)
    sizes |= dict(temporal_patch_size=2, out_hidden_size=3584, num_position_embeddings=2304) | config["vision_config"]
    if sizes["out_hidden_size"] != text["hidden_size"]:
        return None
    width, mlp_width, patch = sizes["hidden_size"], sizes["intermediate_size"], sizes["patch_size"]
    merged = sizes["spatial_merge_size"] ** 2
    tensors = _linear("visual.patch_embed.proj", width, CHANNELS, sizes["temporal_patch_size"], patch, patch)
    tensors["visual.pos_embed.weight"] = (sizes["num_position_embeddings"], width)
    for block in (f"visual.blocks.{index}" for index in range(sizes["depth"])):
        tensors |= _linear(f"{block}.norm1", width) | _linear(f"{block}.norm2", width)
        tensors |= _linear(f"{block}.attn.qkv", 3 * width, width) | _linear(f"{block}.attn.proj", width, width)
        tensors |= _linear(f"{block}.mlp.linear_fc1", mlp_width, width)
        tensors |= _linear(f"{block}.mlp.linear_fc2", width, mlp_width)
    tensors |= _linear("visual.merger.norm", width)
    tensors |= _linear("visual.merger.linear_fc1", merged * width, merged * width)
    tensors |= _linear("visual.merger.linear_fc2", text["hidden_size"], merged * width)
    max_tokens = max(int(sizes.get("max_image_tokens", QWEN_MAX_TOKENS)), 1)
    shape = TowerShape(sizes["depth"], width, mlp_width, patch, merged, max_tokens)
    defaults = dict(image=248056, vision_start=248053, vision_end=248054)
    tokens = ImageTokens(*(config.get(f"{name}_token_id", id) for name, id in defaults.items()))
    return VisionConfig("qwen3.5", shape, tokens, sizes, tensors)


def _gemma4_tokens(config: Json) -> ImageTokens:
    defaults = dict(image=258880, boi=255999, eoi=258882)
    return ImageTokens(*(config.get(f"{name}_token_id", id) for name, id in defaults.items()))


def _gemma4(config: Json, text: Json) -> VisionConfig:
    sizes = GEMMA4_PATCHES | dict(hidden_size=768, intermediate_size=3072, num_hidden_layers=16, head_dim=64)
    sizes |= dict(num_attention_heads=12, num_key_value_heads=12, position_embedding_size=10240)
    sizes |= config["vision_config"]
    width, mlp_width, patch = sizes["hidden_size"], sizes["intermediate_size"], sizes["patch_size"]
    queries, keys = (sizes[name] * sizes["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    matrices = {
        "self_attn.q": (queries, width), "self_attn.k": (keys, width), "self_attn.v": (keys, width),
        "self_attn.o": (width, queries),
        "mlp.gate": (mlp_width, width), "mlp.up": (mlp_width, width), "mlp.down": (width, mlp_width),
    }  # fmt: skip
    bounds = ("input_min", "input_max", "output_min", "output_max") if sizes.get("use_clipped_linears") else ()
    tensors: Shapes = {
        "vision_tower.patch_embedder.input_proj.weight": (width, CHANNELS * patch**2),
        "vision_tower.patch_embedder.position_embedding_table": (2, sizes["position_embedding_size"], width),
        "embed_vision.embedding_projection.weight": (text["hidden_size"], width),
    }
    for layer in (f"vision_tower.encoder.layers.{index}" for index in range(sizes["num_hidden_layers"])):
        for name, matrix in matrices.items():
            tensors[f"{layer}.{name}_proj.linear.weight"] = matrix
            tensors |= {f"{layer}.{name}_proj.{bound}": (1,) for bound in bounds}
        tensors |= {f"{layer}.self_attn.{name}_norm.weight": (sizes["head_dim"],) for name in "qk"}
        for norm in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            tensors[f"{layer}.{norm}_layernorm.weight"] = (width,)
    if sizes.get("standardize"):
        tensors |= {"vision_tower.std_bias": (width,), "vision_tower.std_scale": (width,)}
    is_bidirectional = text.get("use_bidirectional_attention") == "vision"
    counts = (sizes["pooling_kernel_size"] ** 2, GEMMA4_MAX_TOKENS)
    shape = TowerShape(sizes["num_hidden_layers"], width, mlp_width, patch, *counts, is_bidirectional)
    return VisionConfig("gemma4", shape, _gemma4_tokens(config), sizes, tensors, text.get("pad_token_id") or 0)


def _gemma4_unified(config: Json, text: Json) -> VisionConfig:
    """It has no layers, but only projects each token's patch."""
    sizes = GEMMA4_PATCHES | dict(mm_embed_dim=3840, mm_posemb_size=1120, output_proj_dims=3840)
    sizes |= config["vision_config"]
    width, patch = sizes["mm_embed_dim"], sizes["patch_size"] * sizes["pooling_kernel_size"]
    inputs = CHANNELS * patch**2
    tensors = _linear("embed_vision.patch_ln1", inputs) | _linear("embed_vision.patch_dense", width, inputs)
    tensors |= _linear("embed_vision.patch_ln2", width) | _linear("embed_vision.pos_norm", width)
    tensors["embed_vision.pos_embedding"] = (sizes["mm_posemb_size"], 2, width)
    projection = (text["hidden_size"], sizes["output_proj_dims"])
    tensors["embed_vision.multimodal_embedder.embedding_projection.weight"] = projection
    is_bidirectional = text.get("use_bidirectional_attention", "vision") == "vision"
    shape = TowerShape(1, width, 0, patch, 1, GEMMA4_MAX_TOKENS, is_bidirectional)
    return VisionConfig("gemma4-unified", shape, _gemma4_tokens(config), sizes, tensors)


_PARSERS: dict[str, Callable[[Json, Json], VisionConfig | None]] = {
    "Idefics3": _smolvlm,
    "SmolVLM": _smolvlm,
    "Qwen3_5": _qwen,
    "Qwen3_5Moe": _qwen,
    "Gemma3": _gemma3,
    "Gemma4": _gemma4,
    "Gemma4Unified": _gemma4_unified,
}
