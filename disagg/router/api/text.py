"""The model's tokenizer, chat template and generation defaults."""

import asyncio
import inspect
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from disagg.router.api.requests import Conversation
from disagg.router.errors import ApiError
from topology.errors import Refused

QUICK_CHARACTERS = 4096  # longer texts are tokenized on another thread, so that streams keep flowing
# Byte-level vocabularies spell printable bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(b): b for b in _PRINTABLE} | {chr(n): b for n, b in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256)}


class Text:
    def __init__(self, folder: Path, vocab_size: int, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer  # takes seconds

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
            files = [folder / "config.json", folder / "generation_config.json"]
            read: list[dict[str, Any]] = [json.loads(file.read_bytes()) if file.exists() else {} for file in files]
            config, self.defaults = read
            self._decoder = self._tokenizer.backend_tokenizer
        except Exception as error:  # transformers and tokenizers raise every kind
            raise Refused(f"Cannot load the tokenizer and generation defaults in {folder}: {error}") from None
        self.vocab_size = vocab_size
        self._added = self._decoder.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in repr(self._decoder.decoder)
        self.token_bytes = cache(self._token_bytes)
        self.special = {id for id, token in self._added.items() if token.special}
        if len(self._tokenizer) <= len(self.special):
            raise Refused(f"{folder} has no tokenizer. Copy the model's tokenizer.json there.")
        ends = [self._tokenizer.eos_token_id, self.defaults.get("eos_token_id", config.get("eos_token_id"))]
        listed = {id for end in ends for id in (end if isinstance(end, list) else [end])}
        self.eos = tuple(id for id in listed if id is not None and 0 <= id < vocab_size)
        self._longest_token = max(map(len, self._decoder.get_vocab()))

    async def encode(self, text: str, add_special_tokens: bool, most_tokens: int) -> list[int]:
        if len(text) > most_tokens * self._longest_token:
            message = f"The prompt has {len(text)} characters, far beyond the context length of {most_tokens} tokens."
            raise ApiError(400, message, "prompt", "context_length_exceeded")

        def encode() -> list[int]:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

        return encode() if len(text) < QUICK_CHARACTERS else await asyncio.to_thread(encode)

    async def encode_chat(self, chat: Conversation, most_tokens: int) -> list[int]:
        apply = self._tokenizer.apply_chat_template
        if not self._tokenizer.chat_template:
            raise ApiError(400, "This model has no chat template; use /v1/completions.", "messages")
        # These are transformers' own arguments. One of them would run a template of the client's.
        if reserved := chat.chat_template_kwargs.keys() & inspect.signature(apply).parameters.keys() - {"documents"}:
            raise ApiError(400, f"chat_template_kwargs may not set {min(reserved)}.", "chat_template_kwargs")
        try:
            text = apply(
                [message.plain() for message in chat.messages],
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **chat.chat_template_kwargs,
            )
        except Exception as error:  # a template is a program, and may raise anything at a conversation
            raise ApiError(400, f"The model's chat template refused the messages: {error}", "messages") from None
        return await self.encode(text, chat.add_special_tokens, most_tokens)

    def decode(self, tokens: list[int]) -> str:
        return str(self._decoder.decode(tokens, skip_special_tokens=False))

    def _token_bytes(self, token: int) -> bytes:
        """Decoding a token alone would lose a leading space, or a part of a character."""
        piece: str = self._decoder.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._byte_level and _BYTES.keys() >= set(piece):
            return bytes(_BYTES[character] for character in piece)
        byte = re.fullmatch(r"<0x([0-9A-F]{2})>", piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace("\u2581", " ").encode()

    def check(self, tokens: list[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocab_size:
                message = f"Token id {token} is outside the vocabulary, which ends at {self.vocab_size - 1}."
                raise ApiError(400, message, param)
