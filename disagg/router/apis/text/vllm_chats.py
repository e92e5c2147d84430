"""Prevents control token injection with the vLLM engine, which applies the chat template and tokenizes by itself.

vLLM has no way to escape a token in a chat. So the router inserts a zero-width space (BREAK) into each control token in
the client's text, and next to each partial token that adjacent text could complete.
"""

import asyncio
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from disagg.router.apis.text.chat_encoder import is_normalizing
from disagg.router.apis.text.control_tokens import ANY_MARK, ControlTokens, any_of
from disagg.router.body import measure_json
from disagg.router.errors import ApiError, Json
from disagg.router.http import ApiRequest
from disagg.router.tenants import Tenant
from topology.errors import Refused

BREAK = "\u200b"
TEMPLATE_FIELDS = ("messages", "tools", "documents", "chat_template_kwargs")
NAME_FIELDS = ("role", "type", "name")
THREAD_FROM_BODY_BYTES = 1 << 16
SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")  # a surrogate escape in JSON
DELETION = re.compile(r"""replace\(\s*(["'])([^"'\\]+)\1\s*,\s*(?:""|'')\s*\)""")  # a template's replace("x", "")
BARE_BRACKET = re.compile(r"""<(["']\s*[~+]|\{\{)""")  # a template that builds a tag from "<" and a variable


class AddedToken(msgspec.Struct):
    content: str
    special: bool = False
    normalized: bool = False


class TekkenToken(msgspec.Struct):
    token_str: str


class TokenizerFile(msgspec.Struct):
    """What we need of tokenizer.json, tokenizer_config.json, chat_template.json or tekken.json."""

    added_tokens: list[AddedToken] = []
    added_tokens_decoder: dict[str, AddedToken] = {}
    special_tokens: list[TekkenToken] | Json | None = None
    normalizer: Json | None = None
    chat_template: str | list[dict[str, str]] | None = None
    eos_token: str | AddedToken | None = None


class VllmChatGuard:
    """Escapes chat requests. It parses the tokenizer files itself, as the router cannot load every vLLM tokenizer."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        names = ("tokenizer.json", "tokenizer_config.json", "chat_template.json", "tekken.json")
        vocabulary, config, processor, tekken = (_read(folder / name) for name in names)
        added = [*vocabulary.added_tokens, *config.added_tokens_decoder.values()]
        if isinstance(tekken.special_tokens, list):
            added += [AddedToken(token.token_str, special=True) for token in tekken.special_tokens]
        eos = config.eos_token.content if isinstance(config.eos_token, AddedToken) else config.eos_token
        stops = [eos] if eos else []
        flags = {token.content: token.special for token in sorted(added, key=lambda token: token.special)}

        templates = [path.read_text(errors="replace") for path in folder.glob("*.jinja")]
        for template in (config.chat_template, processor.chat_template):
            named = template if isinstance(template, list) else [{"template": template or ""}]
            templates += [each.get("template", "") for each in named]
        source = chat_template or "\n".join(templates)

        self.controls = ControlTokens(dict.fromkeys(stops, True) | flags, source, stops)
        spellings = self.controls.spellings
        self.beginnings = {token[:length] for token in spellings for length in range(1, len(token))} - spellings
        self.first_characters = any_of(token[0] for token in spellings)
        self.without_first = any_of(token[1:] for token in spellings if len(token) > 2)
        self._tag_names = {token[1:-1] for token in spellings if token[0] == "<" and BARE_BRACKET.search(source)}
        self.max_length = max(map(len, spellings), default=0)
        # Transformations that the template or normalizer may apply to a text, each with the tokens it must not create.
        self.rewrites = [(rewrite, self.controls.pattern) for rewrite in _template_rewrites(source)]
        normalized = [token.content for token in added if token.normalized and token.content in spellings]
        normalizer = _load_normalizer(vocabulary.normalizer if normalized else None)
        if is_normalizing(normalizer):
            self.rewrites.append((normalizer.normalize_str, any_of(map(normalizer.normalize_str, normalized))))

    async def protect(self, request: ApiRequest) -> None:
        """Escapes a chat request's body in place. Completion requests are left unchanged."""
        if "messages" not in request.body:
            return
        if not self.controls.spellings:
            message = "The model's folder has no tokenizer that lists its control tokens, so a chat's text could forge "
            raise ApiError(400, message + "them. Copy its tokenizer.json there, or use /v1/completions.", "messages")

        def protected() -> Json:
            fields = self.protected_fields(request.body)
            _scope_media_ids(fields["messages"], request.tenant)
            return fields

        is_large = request.body_bytes >= THREAD_FROM_BODY_BYTES
        request.body.update(await asyncio.to_thread(protected) if is_large else protected())

    def protected_fields(self, body: Json) -> Json:
        chat = _Chat(self)
        fields = {name: body[name] for name in TEMPLATE_FIELDS if name in body}
        if isinstance(fields.get("messages"), list):
            fields["messages"] = [self._with_marks(message) for message in fields["messages"]]
        if self._tag_names and "tools" in fields:
            fields["tools"] = self._without_tag_names(fields["tools"])
        try:
            return {name: chat.protect(value) for name, value in fields.items()}
        except RecursionError:
            raise ApiError(400, "A tool call's arguments are nested too deeply.", "messages") from None

    def _without_tag_names(self, schema: Any, has_names: bool = False) -> Any:
        """Escapes schema keys. Qwen3-Coder's template turns unknown keys into tags, so `think` would give `<think>`."""
        if isinstance(schema, list):
            return [self._without_tag_names(each) for each in schema]
        if not isinstance(schema, dict):
            return schema
        changed = {}
        for key, value in schema.items():
            is_tag = key in self._tag_names and not has_names
            changed[BREAK + key if is_tag else key] = self._without_tag_names(
                value, key == "properties" and not has_names
            )
        return changed

    def _with_marks(self, message: Any) -> Any:
        """Marks an assistant message's trusted tokens. They then no longer match their spelling, so get no BREAK."""
        if not isinstance(message, dict) or message.get("role") != "assistant":
            return message

        def marked(part: Any) -> Any:
            has_text = isinstance(part, dict) and isinstance(part.get("text"), str)
            return part | {"text": self.controls.mark_answer(part["text"])} if has_text else part

        if isinstance(message.get("content"), list):
            message = message | {"content": [marked(part) for part in message["content"]]}
        return self.controls.mark_message(message)


class _Chat:
    """Escapes the strings of one request, in order, since one string can complete a token that another started."""

    def __init__(self, guard: VllmChatGuard) -> None:
        self._guard = guard
        self._openers: set[str] = set()  # first characters, such as `<`, that ended earlier texts; too common to escape

    def protect(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, list):
            return [self.protect(each) for each in value]
        if isinstance(value, dict):
            return {self._text(key, is_name=True): self._field(key, each) for key, each in value.items()}
        return value

    def _field(self, key: str, value: Any) -> Any:
        if key in NAME_FIELDS and isinstance(value, str):
            return self._text(value, is_name=True)
        return self._arguments(value) if key == "arguments" else self.protect(value)

    def _arguments(self, arguments: Any) -> Any:
        """Escapes arguments after parsing them, as vLLM's json.loads turns `\\u003c` into `<`."""
        if isinstance(arguments, str):
            measure_json(arguments.encode())  # raises if there are too many values
            try:
                parsed = json.loads(arguments)
            except ValueError:
                return self._text(arguments)
            if SURROGATE.search(arguments) and ANY_MARK.search(json.dumps(parsed, ensure_ascii=False)):
                raise ApiError(400, "A tool call's arguments have a lone surrogate, which is no character.", "messages")
            protected = self.protect(parsed)
            if protected != parsed:
                arguments = json.dumps(protected)
        return self.protect(arguments)

    def _text(self, text: str, is_name: bool = False) -> str:
        """Escapes one string. A name (a key, role or type) never directly follows other client text."""
        guard = self._guard
        while guard.controls.pattern.search(text):  # repeat, as one token may be nested in another
            text = guard.controls.pattern.sub(_with_break, text)
        text = self._with_ends_broken(text, openers=() if is_name else self._openers)
        for rewrite, tokens in guard.rewrites:
            if token := tokens.search(rewrite(ANY_MARK.sub(BREAK, text))):
                raise _refusal(token[0])
        return guard.controls.unmark(text)

    def _with_ends_broken(self, text: str, openers: Iterable[str]) -> str:
        """Escapes partial tokens at either end, as a template may trim a text and join it to another or a bracket."""
        guard = self._guard
        trimmed = text.strip()
        continues = trimmed and any(opener + trimmed in guard.beginnings for opener in openers)
        if continues or guard.without_first.match(trimmed):
            text = BREAK + text
        for first in guard.first_characters.finditer(trimmed, max(len(trimmed) - guard.max_length, 0)):
            end = trimmed[first.start() :]
            if len(end) == 1:
                self._openers.add(end)
            elif end in guard.beginnings:
                length = len(text.rstrip())
                return text[:length] + BREAK + text[length:]
        return text


def _scope_media_ids(messages: Any, tenant: Tenant) -> None:
    """Prefixes media `uuid`s with the tenant. vLLM caches by `uuid` alone, ignoring `cache_salt` and the content."""
    if not tenant.name or not isinstance(messages, list):
        return
    prefix = f"{tenant.name}/"
    for message in messages:
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and part.get("uuid") is not None:
                # idempotent, as each version's guard runs it
                part["uuid"] = prefix + str(part["uuid"]).removeprefix(prefix)


def _with_break(token: re.Match[str]) -> str:
    if len(token[0]) == 1:
        raise _refusal(token[0])
    return token[0][0] + BREAK + token[0][1:]


def _refusal(token: str) -> ApiError:
    return ApiError(400, f"vLLM would turn some of the chat's text into the control token {token}.", "messages")


def _template_rewrites(source: str) -> list[Callable[[str], str]]:
    """The template's string operations that could create a control token. SmolLM3's, for one, deletes `/think`."""
    rewrites: list[Callable[[str], str]] = [
        getattr(str, name) for name in ("lower", "upper") if re.search(rf"[|.]\s*{name}\b", source)
    ]
    deleted = [match[2] for match in DELETION.finditer(source)]

    def after_deletions(text: str) -> str:
        stages = []
        for each in deleted:
            if each in text:
                text = text.replace(each, "")
                stages.append(text)
        return "\n".join(stages)

    return [*rewrites, after_deletions] if deleted else rewrites


def _load_normalizer(normalizer: Json | None) -> Any:
    empty = {"normalizer": normalizer, "model": {"type": "BPE", "vocab": {}, "merges": []}}
    return Tokenizer.from_str(json.dumps(empty)).normalizer


def _read(path: Path) -> TokenizerFile:
    try:
        return msgspec.json.decode(path.read_bytes(), type=TokenizerFile) if path.exists() else TokenizerFile()
    except (OSError, msgspec.DecodeError) as error:
        raise Refused(f"Cannot read the control tokens in {path}: {error}") from None
