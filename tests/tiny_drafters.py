"""Tiny MTP and EAGLE-3 checkpoints with the published tensor names, and plain references for their logits.

A reference has no cache. As in the publishers' code, its row i joins the hidden state of token i with token i + 1.
"""

import json
import re
import shutil

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from disagg.checkpoint.hub import read_config
from disagg.models import parse_config
from launcher.config.deployment import DeploymentConfig
from launcher.planning.drafts import with_drafter
from launcher.planning.model import ModelInfo
from launcher.planning.tensors import read_headers
from tests.tiny_models import reference_model

SIZE = 64
ONE_LAYER = {  # what makes a family's only layer the kind that its MTP layer is
    "deepseek-v3": dict(first_k_dense_replace=0),
    "deepseek-v3.2": dict(first_k_dense_replace=0),
    "glm4-moe": dict(first_k_dense_replace=0),
    "qwen3-next": dict(layer_types=None, full_attention_interval=1),
    "qwen3.5": dict(layer_types=None, full_attention_interval=1),
    "qwen3.5-moe": dict(layer_types=None, full_attention_interval=1),
    "deepseek-v4": dict(compress_ratios=(0,), num_hash_layers=0),
}


def drafting_config(folder, speculate, draft_model=None):
    """The model's config with its draft network, as the plan makes it."""
    options = dict(model=str(folder), speculate=speculate, draft_model=draft_model and str(draft_model))
    info = ModelInfo(spec=parse_config(read_config(str(folder))), headers=read_headers(str(folder), folder, 0))
    return with_drafter(info, DeploymentConfig(**options))[0].spec


def random_weights(shapes, norm_mean=1.0):
    generator = torch.Generator().manual_seed(0)
    noise = {name: torch.randn(shape, generator=generator) * 0.15 for name, shape in shapes.items()}
    return {f"{name}.weight": each + norm_mean * ("norm" in name) for name, each in noise.items()}


def rms_norm(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def hooked(model, module, before=None, **inputs):
    """Runs a transformers model. Returns its last hidden state, and what `module` returned."""
    seen = []
    with (
        module.register_forward_pre_hook(lambda _, args: None if before is None else (before[None], *args[1:])),
        module.register_forward_hook(lambda _, args, out: seen.append(out)),
    ):
        last = model(**inputs, use_cache=False).last_hidden_state
    return last[0], seen[0][0]


class Mtp:
    """Its block is transformers' own layer of that family."""

    def __init__(self, tiny, family, folder, **changes):
        self.folder = shutil.copytree(tiny(family, **changes), folder)
        self._model_folder = tiny(family, **changes)
        self._block_folder = tiny(family, **changes | ONE_LAYER[family] | dict(seed=1, num_hidden_layers=1))
        self._is_v4, is_qwen = family == "deepseek-v4", family.startswith("qwen")
        self._one = float(is_qwen)  # Qwen's norms multiply by 1 + weight
        if self._is_v4:
            prefix = layer = "mtp.0."
            self._names, norm = ("enorm", "hnorm", "e_proj", "h_proj"), "norm"
        elif is_qwen:
            prefix, layer = "mtp.", "mtp.layers.0."
            self._names, norm = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"), "norm"
        else:
            prefix = layer = f"model.layers.{read_config(str(folder))['num_hidden_layers']}."
            self._names, norm = ("enorm", "hnorm", "eh_proj"), "shared_head.norm"
        matrix = (SIZE, SIZE if self._is_v4 else 2 * SIZE)
        self._own = random_weights({n: (SIZE,) if "norm" in n else matrix for n in self._names}, 1 - self._one)

        tensors = {prefix + name: tensor for name, tensor in self._own.items()}
        renames = {r"layers\.0\.": layer, r"norm\.": f"{prefix}{norm}.", r"hc_head(\.hc)?_": f"{prefix}hc_head_"}
        for path in self._block_folder.glob("*.safetensors"):
            for name, tensor in load_file(path).items():
                for pattern, new in renames.items():
                    if found := re.match(rf"(model\.)?(language_model\.)?{pattern}", name):
                        tensors[new + name[found.end() :]] = tensor
        save_file(tensors, folder / "model-mtp.safetensors")
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        index["weight_map"] |= dict.fromkeys(tensors, "model-mtp.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        self.config = drafting_config(folder, "mtp")

    def model_hidden(self, tokens):
        model = reference_model(self._model_folder).model
        normalized, raw = hooked(model, model.layers[-1], input_ids=tokens[None])
        return raw if self._is_v4 else normalized

    def __call__(self, hidden, next_tokens):
        model, block = reference_model(self._model_folder), reference_model(self._block_folder).model
        embedding_norm, hidden_norm, *matrices = (self._own[f"{name}.weight"] for name in self._names)
        eps = model.config.rms_norm_eps
        embeddings = rms_norm(model.model.embed_tokens(next_tokens), embedding_norm + self._one, eps)
        hidden = rms_norm(hidden, hidden_norm + self._one, eps)
        if self._is_v4:
            joined = (embeddings @ matrices[0].T)[:, None] + hidden @ matrices[1].T
        else:
            joined = torch.cat([embeddings, hidden], 1) @ matrices[0].T
        normalized, raw = hooked(block, block.layers[0], before=joined, input_ids=next_tokens[None])
        return raw if self._is_v4 else normalized, model.lm_head(normalized)

    def token_of(self, index):
        return index


class Eagle3:
    """For a Llama of 6 layers. `is_nested` chooses speculators' format, and otherwise it has its authors'."""

    HEADS, KV_HEADS, DIM, WIDTH = 4, 2, 16, 96

    def __init__(self, model_folder, folder, is_nested, vocabulary=range(2, 202, 2), taps=(1, 2, 4)):
        self.folder, self.draft_folder, self._is_nested = model_folder, folder, is_nested
        self.vocabulary = torch.tensor(vocabulary)
        self._taps = taps if is_nested else (2, 3, 3)  # the second are the defaults for 6 layers
        self._layer = layer = "layers.0" if is_nested else "midlayer"
        kv_size = self.KV_HEADS * self.DIM
        shapes = {f"{layer}.self_attn.{part}_proj": (kv_size, 2 * SIZE) for part in "kv"}
        shapes |= {f"{layer}.self_attn.q_proj": (SIZE, 2 * SIZE), f"{layer}.self_attn.o_proj": (SIZE, SIZE)}
        shapes |= {f"{layer}.mlp.{part}_proj": (self.WIDTH, SIZE) for part in ("gate", "up")}
        shapes |= {
            f"{layer}.{name}": (SIZE,) for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")
        }
        shapes |= {f"{layer}.mlp.down_proj": (SIZE, self.WIDTH), "fc": (SIZE, 3 * SIZE), "norm": (SIZE,)}
        self.weights = random_weights(shapes | {"lm_head": (len(vocabulary), SIZE)})
        self.save()

    def save(self):
        config = dict(
            model_type="llama", num_hidden_layers=1, hidden_size=SIZE, num_attention_heads=self.HEADS,
            num_key_value_heads=self.KV_HEADS, intermediate_size=self.WIDTH, rope_theta=500.0,
            vocab_size=parse_config(read_config(str(self.folder))).vocab_size,
            max_position_embeddings=2048, rms_norm_eps=1e-6,
        )  # fmt: skip
        if self._is_nested:
            config = dict(transformer_layer_config=config, eagle_aux_hidden_state_layer_ids=self._taps)
            config |= dict(speculators_model_type="eagle3", norm_before_residual=True)
        self.draft_folder.mkdir(exist_ok=True)
        (self.draft_folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": len(self.vocabulary)}))
        offsets = self.vocabulary - torch.arange(len(self.vocabulary))
        tensors = {name: each.detach() for name, each in self.weights.items()} | {"d2t": offsets}
        save_file(tensors, self.draft_folder / "model.safetensors")
        self.config = drafting_config(self.folder, "eagle3", self.draft_folder)

    def model_hidden(self, tokens):
        with torch.no_grad():
            batch = tokens.view(-1, tokens.shape[-1])
            layer_inputs = reference_model(self.folder)(batch, output_hidden_states=True).hidden_states
        joined = torch.cat([layer_inputs[index] for index in self._taps], -1).view(*tokens.shape, -1)
        return joined @ self.weights["fc.weight"].T

    def __call__(self, hidden, next_tokens):
        def own(name):
            return self.weights[f"{self._layer}.{name}.weight"]

        def heads(name):
            return (x @ own(f"self_attn.{name}_proj").T).unflatten(-1, (-1, self.DIM)).transpose(-2, -3)

        def rotated(x):
            angles = torch.arange(x.shape[-2])[:, None] * 500.0 ** (-torch.arange(0, self.DIM, 2) / self.DIM)
            turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
            return torch.cat([turned.real, turned.imag], -1)

        embeddings = reference_model(self.folder).model.embed_tokens.weight.detach()[next_tokens]
        normalized = rms_norm(hidden, own("hidden_norm"))
        x = torch.cat([rms_norm(embeddings, own("input_layernorm")), normalized], -1)
        q, k, v = rotated(heads("q")), rotated(heads("k")), heads("v")
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(-2, -3)
        hidden = (normalized if self._is_nested else hidden) + attended.flatten(-2) @ own("self_attn.o_proj").T
        x = rms_norm(hidden, own("post_attention_layernorm"))
        hidden = hidden + (F.silu(x @ own("mlp.gate_proj").T) * (x @ own("mlp.up_proj").T)) @ own("mlp.down_proj").T
        return hidden, rms_norm(hidden, self.weights["norm.weight"]) @ self.weights["lm_head.weight"].T

    def token_of(self, index):
        return self.vocabulary[index]


class DraftModel:
    """Another Llama, which needs none of the model's hidden states."""

    def __init__(self, model_folder, folder):
        self.folder, self._draft_folder = model_folder, folder
        self.config = drafting_config(model_folder, "draft", folder)

    @torch.inference_mode()
    def logits(self, tokens):
        return reference_model(self._draft_folder)(torch.tensor([tokens])).logits[0, -1]


@torch.inference_mode()
def reference_drafts(drafter, context, num_drafts):
    """The greedy drafts that follow `context`, each with its logits."""
    tokens, drafts = list(context), []
    hidden = None if isinstance(drafter, DraftModel) else drafter.model_hidden(torch.tensor(context[:-1]))
    for _ in range(num_drafts):
        if hidden is None:
            logits = drafter.logits(tokens)
            tokens.append(int(logits.argmax()))
        else:
            output, all_logits = drafter(hidden, torch.tensor(tokens[1:]))
            hidden, logits = torch.cat([hidden, output[-1:]]), all_logits[-1]
            tokens.append(int(drafter.token_of(logits.argmax())))
        drafts.append((tokens[-1], logits))
    return drafts
