"""transformers' vision towers, built over the model's own weights and run a layer at a time.

Their own `forward` cannot pause, and waits for the device to find the padding. These inputs have none.
"""

from abc import ABC, abstractmethod
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from disagg.kernels.interface import Kernels
from disagg.layers.context import Pausing
from disagg.models.base import Decoder
from disagg.models.vision import Family, VisionConfig
from disagg.runner.request_state import to_device


class Tower(ABC):
    has_fixed_size: ClassVar[bool] = False  # if true, `encode` may be given several images

    def __init__(self, model: Decoder, config: VisionConfig) -> None:
        from transformers.initialization import no_init_weights  # the import takes seconds

        assert model.tower
        self._config = config
        self._kernels: Kernels = model.kernels
        with no_init_weights():  # its own parameters are never touched, so they take no memory
            modules = nn.ModuleDict(self._build(SimpleNamespace(hidden_size=model.config.hidden_size)))
        shapes = {name: tensor.shape for name, tensor in modules.state_dict().items()}
        weights = {name: weight.data.view(shapes[name]) for name, weight in model.tower.by_name.items()}
        modules.requires_grad_(False).load_state_dict(weights, assign=True)
        self._modules: Any = modules.to(next(iter(weights.values())).device).eval()

    @abstractmethod
    def _build(self, text_config: Any) -> dict[str, nn.Module]:
        """The modules, under their names in the checkpoint."""

    @abstractmethod
    def encode(self, pixels: Tensor) -> Pausing[Tensor]:
        """Normalized pixels [images, height, width, 3] -> [images, tokens, hidden]. It pauses between its layers."""

    def _vision_config(self, config_class: Any) -> Any:
        config = config_class(**{key: value for key, value in self._config.sizes.items() if key != "model_type"})
        config._attn_implementation = "sdpa"
        return config


def _through_layers(layers: Any, hidden: Tensor, **inputs: Any) -> Pausing[Tensor]:
    for index, layer in enumerate(layers):
        if index:
            yield
        hidden = layer(hidden, attention_mask=None, **inputs)
    return hidden


def _patches(pixels: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """[1, height, width, 3] -> the patches [1, n, size * size * 3] in reading order, and their (x, y) [1, n, 2]."""
    rows, columns = pixels.shape[1] // size, pixels.shape[2] // size
    index = torch.arange(rows * columns, device=pixels.device)
    patches = pixels.view(rows, size, columns, -1).transpose(1, 2).reshape(1, rows * columns, -1)
    return patches, torch.stack([index % columns, index // columns], 1)[None]


class SmolVlmTower(Tower):
    has_fixed_size = True

    def _build(self, text_config: Any) -> dict[str, nn.Module]:
        from transformers.models.idefics3 import configuration_idefics3, modeling_idefics3

        vision = self._vision_config(configuration_idefics3.Idefics3VisionConfig)
        whole = SimpleNamespace(vision_config=vision, text_config=text_config, scale_factor=vision.scale_factor)
        return {
            "vision_model": modeling_idefics3.Idefics3VisionTransformer(vision),
            "connector": modeling_idefics3.Idefics3Connector(whole),
        }

    def encode(self, pixels: Tensor) -> Pausing[Tensor]:
        tower, side = self._modules.vision_model, pixels.shape[1] // self._config.shape.patch_size
        hidden = tower.embeddings(
            pixels.permute(0, 3, 1, 2), pixels.new_ones(len(pixels), side, side, dtype=torch.bool)
        )
        hidden = yield from _through_layers(tower.encoder.layers, hidden)
        embeddings: Tensor = self._modules.connector(tower.post_layernorm(hidden))
        return embeddings


class Gemma3Tower(Tower):
    has_fixed_size = True

    def _build(self, text_config: Any) -> dict[str, nn.Module]:
        from transformers.models.gemma3 import modeling_gemma3
        from transformers.models.siglip import configuration_siglip, modeling_siglip

        vision, num_tokens = self._vision_config(configuration_siglip.SiglipVisionConfig), self._config.shape.max_tokens
        whole = SimpleNamespace(vision_config=vision, text_config=text_config, mm_tokens_per_image=num_tokens)
        return {
            "vision_tower": modeling_siglip.SiglipVisionModel(vision),
            "multi_modal_projector": modeling_gemma3.Gemma3MultiModalProjector(whole),
        }

    def encode(self, pixels: Tensor) -> Pausing[Tensor]:
        tower = self._modules.vision_tower
        hidden = yield from _through_layers(tower.encoder.layers, tower.embeddings(pixels.permute(0, 3, 1, 2)))
        embeddings: Tensor = self._modules.multi_modal_projector(tower.post_layernorm(hidden))
        return embeddings


class Gemma4Tower(Tower):
    def _build(self, text_config: Any) -> dict[str, nn.Module]:
        from transformers.models.gemma4 import configuration_gemma4, modeling_gemma4

        vision = self._vision_config(configuration_gemma4.Gemma4VisionConfig)
        return {
            "vision_tower": modeling_gemma4.Gemma4VisionModel(vision),
            "embed_vision": modeling_gemma4.Gemma4MultimodalEmbedder(vision, text_config),
        }

    def encode(self, pixels: Tensor) -> Pausing[Tensor]:
        tower, shape = self._modules.vision_tower, self._config.shape
        patches, positions = _patches(pixels, shape.patch_size)
        no_padding = pixels.new_zeros(patches.shape[:2], dtype=torch.bool)
        hidden = tower.patch_embedder(patches, positions, no_padding)
        rope = dict(position_embeddings=tower.encoder.rotary_emb(hidden, positions), position_ids=positions)
        hidden = yield from _through_layers(tower.encoder.layers, hidden, **rope)
        pooled, _ = tower.pooler(hidden, positions, no_padding, hidden.shape[1] // shape.patches_per_token)
        if tower.config.standardize:
            pooled = (pooled - tower.std_bias.float()) * tower.std_scale.float()
        embeddings: Tensor = self._modules.embed_vision(pooled.to(hidden.dtype))
        return embeddings


class Gemma4UnifiedTower(Tower):
    def _build(self, text_config: Any) -> dict[str, nn.Module]:
        from transformers.models.gemma4_unified import configuration_gemma4_unified, modeling_gemma4_unified

        vision = self._vision_config(configuration_gemma4_unified.Gemma4UnifiedVisionConfig)
        return {"embed_vision": modeling_gemma4_unified.Gemma4UnifiedVisionEmbedder(vision, text_config)}

    def encode(self, pixels: Tensor) -> Pausing[Tensor]:
        yield from ()
        patches, positions = _patches(pixels, self._config.shape.patch_size)
        embeddings: Tensor = self._modules.embed_vision(patches, positions, return_dict=True).pooler_output
        return embeddings


class QwenTower(Tower):
    """A screenshot has 8,000 patches, so the patch embedding is one GEMM, and RoPE is our fused kernel."""

    def _build(self, text_config: Any) -> dict[str, nn.Module]:
        from transformers.models.qwen3_5 import configuration_qwen3_5, modeling_qwen3_5

        vision = self._vision_config(configuration_qwen3_5.Qwen3_5VisionConfig)
        self._frequencies = modeling_qwen3_5.Qwen3_5VisionRotaryEmbedding(vision).inv_freq
        return {"visual": modeling_qwen3_5.Qwen3_5VisionModel(vision)}

    def encode(self, pixels: Tensor) -> Pausing[Tensor]:
        tower = self._modules.visual
        hidden, positions = self._embed(pixels)
        angles = (positions[..., None] * to_device(self._frequencies, pixels.device)).flatten(1)
        rows = torch.arange(len(hidden), dtype=torch.int32, device=pixels.device)
        rope = (rows, torch.cat([angles.cos(), angles.sin()], 1))
        for index, block in enumerate(tower.blocks):
            if index:
                yield
            hidden += self._attend(block.attn, block.norm1(hidden), rope)
            hidden += block.mlp(block.norm2(hidden))
        embeddings: Tensor = tower.merger(hidden)
        return embeddings[None]

    def _embed(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """[1, height, width, 3] -> [patches, width], and (y, x) [patches, 2]. A token's patches are adjacent."""
        tower, size = self._modules.visual, self._config.shape.patch_size
        rows, columns, merge = pixels.shape[1] // size, pixels.shape[2] // size, tower.spatial_merge_size
        patches, positions = _patches(pixels, size)
        order = torch.arange(rows * columns, device=pixels.device).view(rows // merge, merge, -1, merge)
        order = order.transpose(1, 2).flatten()

        convolution = tower.patch_embed.proj  # it takes several video frames, and an image is the same in each
        weight = convolution.weight.sum(2).permute(0, 2, 3, 1).flatten(1)
        table = tower.pos_embed.weight.T.reshape(1, -1, tower.num_grid_per_side, tower.num_grid_per_side)
        learned = F.interpolate(table.float(), (rows, columns), mode="bilinear", align_corners=True)
        hidden = F.linear(patches[0], weight, convolution.bias).add_(learned[0].flatten(1).T)
        return hidden[order], positions[0, order].flip(1)

    def _attend(self, attention: Any, x: Tensor, rope: tuple[Tensor, Tensor]) -> Tensor:
        """[patches, width] -> [patches, width]"""
        heads = attention.qkv(x).view(len(x), 3 * attention.num_heads, -1)
        self._kernels.rotate(heads[:, : 2 * attention.num_heads], rope, interleaved=False)
        q, k, v = heads.transpose(0, 1)[None].chunk(3, 1)
        out: Tensor = attention.proj(F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1))
        return out


TOWERS: dict[Family, type[Tower]] = {
    "smolvlm": SmolVlmTower,
    "qwen3.5": QwenTower,
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
    "gemma4-unified": Gemma4UnifiedTower,
}
