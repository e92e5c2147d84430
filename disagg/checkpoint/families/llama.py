"""Llama and Mistral: the decoder that every other family varies."""

from disagg.checkpoint.rope import read_rope
from disagg.checkpoint.spec import Config, ModelSpec, UnsupportedModel


def llama(config: Config, theta: float = 1e4, eps: float = 1e-6) -> ModelSpec:
    if config.get("hidden_act", "silu") != "silu":
        raise UnsupportedModel(f"its activation is {config['hidden_act']!r}, not silu")
    if config.get("mlp_bias"):
        raise UnsupportedModel("its MLP has biases (mlp_bias)")
    heads, positions = int(config["num_attention_heads"]), int(config["max_position_embeddings"])
    if config.get("use_sliding_window", True) and (config.get("sliding_window") or positions) < positions:
        raise UnsupportedModel("it uses sliding-window attention")
    head_dim = int(config.get("head_dim") or config["hidden_size"] // heads)
    rope = read_rope(config, theta)
    if rope["rope_type"] == "yarn":
        positions = max(positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return ModelSpec(
        layers=int(config["num_hidden_layers"]),
        hidden=int(config["hidden_size"]),
        heads=heads,
        kv_heads=int(config.get("num_key_value_heads") or heads),
        head_dim=head_dim,
        mlp_width=int(config["intermediate_size"]),
        vocab=int(config["vocab_size"]),
        max_positions=positions,
        norm_eps=float(config.get("rms_norm_eps", eps)),
        rope=rope,
        attention_scale=head_dim**-0.5,
        tied_embeddings=config.get("tie_word_embeddings", False),
        qkv_bias=config.get("attention_bias", False),
        output_bias=config.get("attention_bias", False),
    )


def mistral(config: Config) -> ModelSpec:
    return llama({"sliding_window": 4096} | config)
