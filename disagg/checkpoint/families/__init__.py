"""One short file per model family, each turning a config.json into a ModelSpec."""

from collections.abc import Callable

from disagg.checkpoint.families import deepseek, granite, llama, mixtral, qwen
from disagg.checkpoint.spec import Config, ModelSpec, UnsupportedModel

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "LlamaForCausalLM": llama.llama,
    "MistralForCausalLM": llama.mistral,
    "Qwen2ForCausalLM": qwen.qwen2,
    "Qwen3ForCausalLM": qwen.qwen3,
    "Qwen2MoeForCausalLM": qwen.qwen2_moe,
    "Qwen3MoeForCausalLM": qwen.qwen3_moe,
    "MixtralForCausalLM": mixtral.mixtral,
    "GraniteMoeForCausalLM": granite.granite_moe,
    "DeepseekV2ForCausalLM": deepseek.deepseek_v2,
    "DeepseekV3ForCausalLM": deepseek.deepseek_v3,
}


def read_spec(config: Config) -> ModelSpec:
    """Raises UnsupportedModel with a reason that completes "the built-in engine cannot run it:"."""
    architecture = (config.get("architectures") or ["not stated"])[0]
    if architecture not in FAMILIES:
        known = ", ".join(name.removesuffix("ForCausalLM") for name in FAMILIES)
        raise UnsupportedModel(f"its architecture is {architecture}; supported: {known}")
    if quantization := config.get("quantization_config"):
        raise UnsupportedModel(f"its weights are quantized ({quantization.get('quant_method', 'unnamed method')})")
    try:
        return FAMILIES[architecture](config)
    except KeyError as missing:
        raise UnsupportedModel(f"its config.json lacks {missing}") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UnsupportedModel(f"its config.json has a value of the wrong kind ({error})") from None
