"""The model's vocabulary as llguidance needs it. The router checks grammars with it, and engines enforce them."""

from pathlib import Path
from typing import Any

import msgspec
from llguidance import LLTokenizer

from topology.errors import Refused

END_OF_GRAMMAR = "<|end_of_grammar|>"
TOKENIZER = "tokenizer.json"
TEKKEN = "tekken.json"  # Mistral's own format


def load_grammar_tokenizer(folder: Path, vocab_size: int) -> LLTokenizer:
    """Holds the GIL for about a second, so call it at startup.

    Its `eos_token` is an extra token that the model lacks. In a mask, it stands for the request's own stop tokens.
    """
    try:
        tokenizer = msgspec.json.decode(_read_tokenizer_json(folder), type=dict[str, msgspec.Raw])
        added = msgspec.json.decode(tokenizer["added_tokens"])
        vocab = msgspec.json.decode(tokenizer["model"])["vocab"]
        end = max([len(vocab), *(token["id"] + 1 for token in added)])
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added.append({"id": end, "content": END_OF_GRAMMAR, "special": True, **flags})
        changes = {"added_tokens": added, "padding": None, "truncation": None}
        return LLTokenizer(msgspec.json.encode(tokenizer | changes).decode(), max(vocab_size, end + 1), eos_token=end)
    except (OSError, ValueError, KeyError, ImportError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise Refused(f"Grammars need a tokenizer.json that llguidance can read: {cause}.") from None


def convert_tekken(folder: Path) -> Any:
    """The transformers tokenizer for a checkpoint that has no tokenizer.json."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer  # the import takes seconds

    return convert_tekken_tokenizer(str(folder / TEKKEN))


def _read_tokenizer_json(folder: Path) -> bytes | str:
    if (folder / TEKKEN).exists() and not (folder / TOKENIZER).exists():
        return str(convert_tekken(folder).backend_tokenizer.to_str())
    return (folder / TOKENIZER).read_bytes()
