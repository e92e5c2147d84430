"""SmolVLM and Idefics3, whose language model is Llama."""

from typing import ClassVar

from disagg.models.base import ConfigJson
from disagg.models.llama import LlamaConfig


class SmolVlmConfig(LlamaConfig):
    """Some checkpoints omit the sizes that equal transformers' defaults for Llama."""

    DEFAULTS: ClassVar[ConfigJson] = {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "max_position_embeddings": 2048,
        "num_attention_heads": 32,
        "num_hidden_layers": 32,
    }
