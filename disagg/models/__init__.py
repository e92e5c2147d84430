"""One file for each model family, with its config and its layers. Importing this does not import torch."""

from disagg.models import (
    deepseek,
    deepseek_v4,
    deepseek_v32,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    llama,
    minimax_m2,
    mistral,
    mixtral,
    olmo2,
    qwen,
    qwen3_next,
    smollm3,
    smolvlm,
)
from disagg.models.base import ConfigJson, ModelConfig, UnsupportedModel
from disagg.models.vision import parse_vision

ARCHITECTURES: dict[str, type[ModelConfig]] = {
    "LlamaForCausalLM": llama.LlamaConfig,
    "MistralForCausalLM": mistral.MistralConfig,
    "MinistralForCausalLM": mistral.MistralConfig,
    "Ministral3ForCausalLM": mistral.Ministral3Config,
    "Qwen2ForCausalLM": qwen.Qwen2Config,
    "Qwen3ForCausalLM": qwen.Qwen3Config,
    "Qwen2MoeForCausalLM": qwen.Qwen2MoeConfig,
    "Qwen3MoeForCausalLM": qwen.Qwen3MoeConfig,
    "MixtralForCausalLM": mixtral.MixtralConfig,
    "GraniteForCausalLM": granite.GraniteConfig,
    "GraniteMoeForCausalLM": granite.GraniteMoeConfig,
    "DeepseekV2ForCausalLM": deepseek.DeepseekV2Config,
    "DeepseekV3ForCausalLM": deepseek.DeepseekV3Config,
    "DeepseekV32ForCausalLM": deepseek_v32.DeepseekV32Config,
    "GlmMoeDsaForCausalLM": deepseek_v32.GlmMoeDsaConfig,
    "DeepseekV4ForCausalLM": deepseek_v4.DeepseekV4Config,
    "SmolLM3ForCausalLM": smollm3.SmolLM3Config,
    "Olmo2ForCausalLM": olmo2.Olmo2Config,
    "Olmo3ForCausalLM": olmo2.Olmo3Config,
    "Glm4MoeForCausalLM": glm4_moe.Glm4MoeConfig,
    "Glm4MoeLiteForCausalLM": glm4_moe.Glm4MoeLiteConfig,
    "MiniMaxM2ForCausalLM": minimax_m2.MiniMaxM2Config,
    "GptOssForCausalLM": gpt_oss.GptOssConfig,
    "Gemma3ForCausalLM": gemma3.Gemma3Config,
    "Gemma4ForCausalLM": gemma4.Gemma4Config,
    "Gemma4UnifiedForCausalLM": gemma4.Gemma4UnifiedConfig,
    "Qwen3NextForCausalLM": qwen3_next.Qwen3NextConfig,
    "Qwen3_5ForCausalLM": qwen3_next.Qwen35Config,
    "Qwen3_5MoeForCausalLM": qwen3_next.Qwen35MoeConfig,
    # These have a vision tower. If vision.py does not know it, only the language model is loaded.
    "Idefics3ForConditionalGeneration": smolvlm.SmolVlmConfig,
    "SmolVLMForConditionalGeneration": smolvlm.SmolVlmConfig,
    "Gemma3ForConditionalGeneration": gemma3.Gemma3Config,
    "Gemma4ForConditionalGeneration": gemma4.Gemma4Config,
    "Gemma4UnifiedForConditionalGeneration": gemma4.Gemma4UnifiedConfig,
    "Mistral3ForConditionalGeneration": mistral.MistralConfig,
    "KimiK25ForConditionalGeneration": deepseek.DeepseekV3Config,
    "Kimi_K25ForConditionalGeneration": deepseek.DeepseekV3Config,
    "Glm4vMoeForConditionalGeneration": glm4_moe.Glm4vMoeConfig,
    "Qwen2VLForConditionalGeneration": qwen.Qwen2VLConfig,
    "Qwen2_5_VLForConditionalGeneration": qwen.Qwen2VLConfig,
    "Qwen3VLForConditionalGeneration": qwen.Qwen3VLConfig,
    "Qwen3_5ForConditionalGeneration": qwen3_next.Qwen35Config,
    "Qwen3_5MoeForConditionalGeneration": qwen3_next.Qwen35MoeConfig,
}
# Mistral3ForConditionalGeneration wraps different language models, identified by text_config.model_type.
MISTRAL3_TEXT_MODELS = {"mistral": mistral.MistralConfig, "ministral3": mistral.Ministral3Config}


def parse_config(config: ConfigJson) -> ModelConfig:
    """Raises UnsupportedModel, with a reason that completes "the built-in engine cannot run it:"."""
    names = config.get("architectures") or ["not stated"]
    if not isinstance(names, list):
        raise UnsupportedModel("its `architectures` is not a list of names")
    architecture = str(names[0])
    if architecture not in ARCHITECTURES:
        known = ", ".join(dict.fromkeys(name.rpartition("For")[0] for name in ARCHITECTURES))
        raise UnsupportedModel(f"its architecture is {architecture}; supported: {known}")
    try:
        text_config = config.get("text_config") or {}
        family = _family(architecture, text_config)
        # tie_word_embeddings may be set at either level. A different lm_head in the checkpoint is still used.
        tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
        merged = family.DEFAULTS | config | text_config | tied
        model = family(merged)
        if vision := parse_vision(config, merged):
            model.vision = vision
        return model
    except KeyError as missing:
        raise UnsupportedModel(f"its config.json lacks {missing}") from None
    except (AttributeError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UnsupportedModel(f"its config.json has a value of the wrong kind ({error})") from None


def _family(architecture: str, text_config: ConfigJson) -> type[ModelConfig]:
    if ARCHITECTURES[architecture] is smolvlm.SmolVlmConfig and text_config.get("model_type", "llama") != "llama":
        raise UnsupportedModel(f"its language model is {text_config['model_type']}; supported: llama")
    if architecture != "Mistral3ForConditionalGeneration":
        return ARCHITECTURES[architecture]
    model_type = text_config.get("model_type", "mistral")
    if model_type not in MISTRAL3_TEXT_MODELS:
        raise UnsupportedModel(f"its language model is {model_type}; supported: {', '.join(MISTRAL3_TEXT_MODELS)}")
    return MISTRAL3_TEXT_MODELS[model_type]
