"""Predicts from a checkpoint's files whether the router can load its tokenizer for the built-in engine.

This mirrors the router's `load_tokenizer` instead of calling it, because transformers takes seconds to import.
"""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from disagg.checkpoint.hub import TOKENIZER, TOKENIZER_CONFIG, VOCABULARIES, present_files, read_optional_json
from disagg.router.apis.text.mistral import tekken_template
from launcher.config.deployment import DeploymentConfig
from launcher.config.vllm_options import vllm_flag_values
from launcher.planning.remedies import Fixable

VLLM_TOKENIZER_FLAGS = {"--tokenizer", "--tokenizer-mode", "--skip-tokenizer-init", "--trust-remote-code", "--config"}
# Without a tokenizer.json, transformers converts these with a library that we do not install.
CONVERTERS = {"tokenizer.model": "sentencepiece", "tiktoken.model": "tiktoken"}


@dataclass(frozen=True)
class TokenizerInfo:
    is_missing: bool = False
    is_code: bool = False  # the tokenizer is custom Python code, which needs --trust-remote-code
    unsupported: str | None = None  # why the router cannot load it; it completes "the tokenizer, which ..."
    lacks_chat_template: bool = False  # a Mistral tokenizer whose version has no built-in chat template


def inspect_tokenizer(folder: Path) -> TokenizerInfo:
    files = present_files(folder, [*VOCABULARIES, "merges.txt", "chat_template.jinja"]).keys()
    settings = read_optional_json(folder / TOKENIZER_CONFIG)
    if "tekken.json" in files:
        has_template = "chat_template.jinja" in files or (TOKENIZER in files and bool(settings.get("chat_template")))
        return _inspect_tekken(folder / "tekken.json", TOKENIZER in files, has_template)
    if files & {TOKENIZER, "vocab.txt"} or files >= {"vocab.json", "merges.txt"}:
        return TokenizerInfo()
    classes = settings.get("auto_map")
    if isinstance(classes, list) or (isinstance(classes, dict) and "AutoTokenizer" in classes):
        return TokenizerInfo(is_code=True, unsupported="is Python code")
    for name, library in CONVERTERS.items():
        if name in files:
            return TokenizerInfo(unsupported=_unless_installed(library, f"a {name}"))
    return TokenizerInfo(is_missing=True)


def _inspect_tekken(path: Path, is_converted: bool, has_template: bool) -> TokenizerInfo:
    tekken = read_optional_json(path)
    stated = tekken.get("config")
    version = str(stated.get("version")) if isinstance(stated, dict) else ""
    # An old tekken.json does not list its special tokens, so it needs mistral-common, which hard-codes them.
    is_complete = is_converted or "special_tokens" in tekken
    return TokenizerInfo(
        unsupported=None if is_complete else _unless_installed("mistral-common", "an old tekken.json"),
        lacks_chat_template=not has_template and not tekken_template(version),
    )


def _unless_installed(library: str, vocabulary: str) -> str | None:
    return None if find_spec(library.replace("-", "_")) else f"is {vocabulary} and needs `pip install {library}`"


def check_tokenizer(config: DeploymentConfig, tokenizer: TokenizerInfo, *, is_native: bool) -> list[str]:
    """Returns notes for the user. A missing tokenizer is not an error, so that a bare config.json can be planned."""
    if VLLM_TOKENIZER_FLAGS & vllm_flag_values(config.role("decode").vllm_args).keys():
        return []
    if tokenizer.is_code and not config.trust_remote_code:
        cause = f"The tokenizer of {config.model} is Python code in its repository, which runs only if you trust it."
        raise Fixable(cause, [{"trust_remote_code": True}], "Read that code, and add --trust-remote-code.")
    if tokenizer.is_missing:
        return [
            f"{config.model} has no tokenizer, so a launch would fail. Use a folder that also has the model's "
            "tokenizer.json and tokenizer_config.json."
        ]
    if is_native and tokenizer.lacks_chat_template and not config.chat_template:
        return [
            f"{config.model} has no chat template, and the router has none for the version of its tekken.json. "
            "Chat requests need --chat-template."
        ]
    return []
