"""Text to tokens and back: the model's tokenizer, and the defaults that come with it."""

import asyncio
import json
import logging
import re
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from disagg.checkpoint.hub import read_optional_json
from disagg.checkpoint.overrides import apply_overrides
from disagg.models import parse_config
from disagg.router.apis.images.processors import PROCESSORS, ImageProcessor
from disagg.router.apis.structured.grammar_compiler import GrammarCompiler
from disagg.router.apis.text.chat_template import ChatTemplate
from disagg.router.apis.text.control_tokens import ControlTokens
from disagg.router.apis.text.deepseek import built_in_template
from disagg.router.apis.text.detokenizer import REPLACEMENT_CHARACTER, IncrementalDetokenizer
from disagg.router.apis.text.marked_template import template_source
from disagg.router.apis.text.prompt_encoder import PromptEncoder
from disagg.router.apis.text.tokenizer_files import is_byte_level, load_tokenizer
from disagg.router.errors import ApiError, Json
from topology.errors import Refused

log = logging.getLogger(__name__)
T = TypeVar("T")

THREAD_FROM_CHARACTERS = 4096  # longer texts are tokenized on a thread, so that the event loop is not blocked
THREAD_FROM_TOKENS = 4096
NUM_THREADS = 2  # so that one long text does not block others; each can use hundreds of bytes per token


def _byte_level_alphabet() -> dict[str, int]:
    """A byte-level vocabulary spells printable bytes as themselves, and the others as the characters from 256 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {chr(byte): byte for byte in printable}
    alphabet.update({chr(256 + index): byte for index, byte in enumerate(others)})
    return alphabet


BYTE_LEVEL_ALPHABET = _byte_level_alphabet()


class ModelTokenizer:
    """The tokenizer, chat template and generation defaults of a checkpoint."""

    def __init__(
        self,
        folder: Path,
        vocab_size: int,
        trust_remote_code: bool,
        chat_template: str | None = None,
        hf_overrides: str = "{}",
    ) -> None:
        try:
            self._tokenizer = load_tokenizer(folder, trust_remote_code)
            model_config = apply_overrides(read_optional_json(folder / "config.json"), json.loads(hf_overrides))
            self.generation_config = read_optional_json(folder / "generation_config.json")
            self._backend = self._tokenizer.backend_tokenizer
            if chat_template:
                self._tokenizer.chat_template = chat_template
            elif not self._tokenizer.chat_template:
                of_processor = read_optional_json(folder / "chat_template.json").get("chat_template")
                self._tokenizer.chat_template = of_processor or built_in_template(
                    model_config.get("model_type"), folder
                )
        except Exception as error:  # transformers and tokenizers raise many exception types
            raise Refused(f"Cannot load the tokenizer and generation defaults in {folder}: {error}") from None

        self._backend.no_truncation()  # tokenizer.json may enable truncation or padding
        self._backend.no_padding()
        self.vocab_size = vocab_size  # the model's, which can be larger than the tokenizer's
        self._added_tokens = self._backend.get_added_tokens_decoder()
        self.special_token_ids = {token_id for token_id, token in self._added_tokens.items() if token.special}
        if len(self._tokenizer) <= len(self.special_token_ids):
            raise Refused(f"{folder} has no tokenizer. Copy the model's tokenizer.json there.")
        self.eos_token_ids = self._find_eos_token_ids(model_config)
        self.token_bytes = cache(self._token_bytes)
        self._is_byte_level = is_byte_level(self._backend.decoder)
        # Only ByteLevel decodes tokens independently. Others use context, such as to drop a text's leading space.
        self._fixed_text = cache(self._whole_text) if repr(self._backend.decoder).startswith("ByteLevel") else None
        self.images: ImageProcessor | None = None
        self.why_no_images = "it has no vision tower that the built-in engine runs"
        if model_config.get("vision_config") is not None:
            self._load_image_processor(folder, model_config)
        image_tokens = self.images.control_tokens if self.images else ()
        self.controls = ControlTokens(
            {token.content: token.special or token.content in image_tokens for token in self._added_tokens.values()},
            template_source(self._tokenizer.chat_template),
            stop_tokens=[token.content for id, token in self._added_tokens.items() if id in self.eos_token_ids],
        )
        self.description = _describe(self._tokenizer)  # before its template is replaced
        self.chat_template = ChatTemplate(self._tokenizer, self.controls, self.images)
        self._encoder = PromptEncoder(self._backend, self.controls)
        self.added_token_ids: dict[str, int] = {token.content: id for id, token in self._added_tokens.items()}
        self.grammars = GrammarCompiler(folder, vocab_size, self.added_token_ids)
        # bounded: its keys come from the model's syntaxes
        self.special_tokens_outside = cache(self._special_tokens_outside)
        self._threads = ThreadPoolExecutor(NUM_THREADS, "tokenizer")

    async def on_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function)

    async def encode(self, text: str, add_special_tokens: bool, max_tokens: int, cache_salt: str) -> "array[int]":
        """Tokenizes a prompt, rejecting early one that is far beyond `max_tokens`. The caller checks the exact length.

        In a raw prompt, all control tokens get their ids. In a chat's `MarkedText`, only the marked ones do.
        """
        encode = partial(self._encoder.encode, text, add_special_tokens, max_tokens, cache_salt)
        return encode() if len(text) < THREAD_FROM_CHARACTERS else await self.on_thread(encode)

    def encode_word(self, word: str) -> set[tuple[int, ...]]:
        """The word's tokenizations, both at the start of a text and after a space."""
        forms = (word.lstrip(), f" {word.lstrip()}") if word.strip() else (word,)
        return {tuple(self._backend.encode(form, add_special_tokens=False).ids) for form in forms} - {()}

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=False))

    def detokenizer(self, prompt: Sequence[int] = ()) -> IncrementalDetokenizer:
        return IncrementalDetokenizer(self.decode, prompt, self._fixed_text)

    async def decode_prompt(self, token_ids: Sequence[int]) -> str:
        if len(token_ids) < THREAD_FROM_TOKENS:
            return self.decode(token_ids)
        # Unlike `decode`, `decode_batch` releases the GIL.
        [text] = await self.on_thread(lambda: self._backend.decode_batch([list(token_ids)], skip_special_tokens=False))
        return str(text)

    def pack_token_ids(self, token_ids: Sequence[int], param: str) -> bytes:
        """Validates token ids and packs them as int32. On a long prompt, this is much faster than `check_token_ids`."""
        try:
            packed = array("I", token_ids)
        except OverflowError:
            self.check_token_ids(token_ids, param)
            raise
        if np.frombuffer(packed, np.uint32).max(initial=0) >= self.vocab_size:
            self.check_token_ids(token_ids, param)
        return packed.tobytes()

    def check_token_ids(self, token_ids: Sequence[int], param: str) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.vocab_size:
                message = f"Token id {token_id} is outside the vocabulary, which ends at {self.vocab_size - 1}."
                raise ApiError(400, message, param)

    def _load_image_processor(self, folder: Path, model_config: Json) -> None:
        """A model whose processor is unusable still serves text."""
        added = {token_id: token.content for token_id, token in self._added_tokens.items()}
        try:
            if vision := parse_config(model_config).vision:
                self.images = PROCESSORS[vision.family](folder, vision, added.get)
        except Exception as error:  # transformers raises many exception types
            self.why_no_images = str(error).rstrip(".")
            log.warning("The model serves text only, as its image processor cannot be loaded: %s", error)

    def _find_eos_token_ids(self, model_config: Json) -> tuple[int, ...]:
        configs = (model_config.get("text_config") or {}) | model_config | self.generation_config
        configured = configs.get("eos_token_id")
        if not isinstance(configured, list):
            configured = [configured]
        candidates = {self._tokenizer.eos_token_id, *configured}
        return tuple(token_id for token_id in candidates if token_id is not None and 0 <= token_id < self.vocab_size)

    def _special_tokens_outside(self, literals: tuple[str, ...]) -> set[int]:
        """The ids of the special tokens that occur in none of these literals."""
        inside = {id for token, id in self.added_token_ids.items() if any(token in literal for literal in literals)}
        return self.special_token_ids - inside

    def _whole_text(self, token_id: int) -> str:
        text = self.decode([token_id])
        return "" if REPLACEMENT_CHARACTER in text else text

    def _token_bytes(self, token_id: int) -> bytes:
        """The token's exact bytes. Decoding it alone would lose a leading space, or a part of a character."""
        token: str = self._backend.id_to_token(token_id) or ""
        if token_id in self._added_tokens:
            return token.encode()
        if self._is_byte_level and all(character in BYTE_LEVEL_ALPHABET for character in token):
            return bytes(BYTE_LEVEL_ALPHABET[character] for character in token)
        # SentencePiece spells a raw byte as <0xNN>, and a space as U+2581.
        raw_byte = re.fullmatch(r"<0x([0-9A-F]{2})>", token)
        if raw_byte:
            return bytes.fromhex(raw_byte[1])
        return token.replace("\u2581", " ").encode()


def _describe(tokenizer: Any) -> Json:
    """The tokenizer details that a client needs to build its own prompts, keyed as in tokenizer_config.json."""
    templates = tokenizer.chat_template
    return {
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token")),
        **tokenizer.special_tokens_map,
        "tokenizer_class": type(tokenizer).__name__,
        "chat_template": templates.get("default") if isinstance(templates, dict) else templates,
    }
