"""Loads a checkpoint's tokenizer with transformers, and fixes the cases where transformers ignores its files."""

from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Regex, pre_tokenizers

from disagg.checkpoint.hub import TOKENIZER_CONFIG, read_optional_json
from disagg.grammar import TEKKEN, TOKENIZER, convert_tekken
from disagg.router.apis.text.mistral import tekken_template


class TokenizerFile(msgspec.Struct):
    decoder: Any = None


class TekkenConfig(msgspec.Struct):
    pattern: str
    version: str = ""


class TekkenFile(msgspec.Struct):
    config: TekkenConfig


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """A transformers tokenizer that has a `backend_tokenizer`."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast  # the import takes seconds

    has_tokenizer, has_tekken = (folder / TOKENIZER).exists(), (folder / TEKKEN).exists()
    tokenizer: Any
    if has_tekken and not has_tokenizer:
        tokenizer = convert_tekken(folder)
        tokenizer.add_bos_token = True  # as Mistral's own tokenizer does
    elif has_tokenizer and _has_only_python_class(folder):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    else:
        # Without mistral_format=False, tekken.json would load as mistral-common's tokenizer, which has no backend.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=_stand_in_config(folder), trust_remote_code=trust_remote_code, mistral_format=False
        )

    # A tokenizer class builds its own pipeline. Some byte-level checkpoints name LlamaTokenizerFast, whose
    # SentencePiece pipeline would drop every space. In that case, load tokenizer.json as it is.
    if has_tokenizer:
        stored = msgspec.json.decode((folder / TOKENIZER).read_bytes(), type=TokenizerFile)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None or is_byte_level(stored.decoder) != is_byte_level(backend.decoder):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)

    if has_tekken:
        tekken = msgspec.json.decode((folder / TEKKEN).read_bytes(), type=TekkenFile).config
        # tekken.json has the pre-tokenizer regex that the model was trained with. tokenizer.json's may differ.
        split = pre_tokenizers.Split(Regex(tekken.pattern), behavior="isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
        tokenizer.chat_template = tokenizer.chat_template or tekken_template(tekken.version)
    return tokenizer


def _has_only_python_class(folder: Path) -> bool:
    """Whether auto_map names only a slow tokenizer, as in Kimi-K2. We need a fast one, so that code is never run."""
    classes = read_optional_json(folder / TOKENIZER_CONFIG).get("auto_map")
    if isinstance(classes, dict):
        classes = classes.get("AutoTokenizer")
    return isinstance(classes, list) and not any(classes[1:])  # [slow class, fast class]


def _stand_in_config(folder: Path) -> Any:
    """A minimal config for an unknown model_type, whose rope_scaling transformers cannot parse. Otherwise None."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    stated, _ = PreTrainedConfig.get_config_dict(folder) if (folder / "config.json").exists() else ({}, {})
    if stated.get("model_type") in CONFIG_MAPPING:
        return None
    return PreTrainedConfig.from_dict({"tokenizer_class": stated.get("tokenizer_class")})


def is_byte_level(decoder: Any) -> bool:
    """Takes a decoder of the tokenizers library, or its JSON."""
    return "ByteLevel" in repr(decoder)
