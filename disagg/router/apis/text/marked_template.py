"""Rewrites and runs a chat template, so that it marks its control tokens (control_tokens.py) and bounds its loops."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from jinja2 import Environment, TemplateSyntaxError

from disagg.router.apis.text.control_tokens import ControlTokens, any_of
from disagg.router.errors import ApiError, Json

# Precedes a literal that starts a control token, as in Phi's `'<|' + role + '|>'`. Clients cannot send it.
PARTIAL_MARK = "\udfff"

# Python cannot kill a thread, so the template counts its own iterations. gpt-oss's is quadratic in the messages.
MAX_INNER_ITERATIONS = 1_000_000
# These snippets are spliced inside an existing block's delimiters, which preserves its whitespace control. Each
# iteration consumes one character from a generator, since counting in a Jinja namespace is far slower.
START_COUNTER = " set disagg_iterations = disagg_budget | select %}{%"
COUNT_ITERATION = (
    "%}{% if not disagg_iterations | first %}"
    "{{ raise_exception('its inner loops would run over ' ~ disagg_budget | length ~ ' times. Send fewer messages.') }}"
    "{% endif "
)
NESTING = {"for": 1, "macro": 1, "endfor": -1, "endmacro": -1}
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation")

Templates = str | dict[str, str] | None  # a checkpoint may have one for chats with tools, and one for others


def template_source(templates: Templates) -> str:
    return "\n".join(templates.values()) if isinstance(templates, dict) else templates or ""


class MarkedTemplate:
    """Installs the rewritten template on a transformers tokenizer, and renders chats with it."""

    def __init__(self, tokenizer: Any, controls: ControlTokens) -> None:
        self._tokenizer = tokenizer
        self._controls = controls
        named = tokenizer.special_tokens_map.items()  # such as bos_token
        self._variables = {name: controls.mark(token) for name, token in named if isinstance(token, str)}
        self._budget = {"disagg_budget": "." * MAX_INNER_ITERATIONS}
        self._composed: re.Pattern[str] | None = None

        original: Templates = tokenizer.chat_template
        literals: list[str] = []

        def mark(literal: str) -> str:
            literals.append(literal)
            return controls.mark(literal)

        tokenizer.chat_template = _rewrite_all(original, mark)
        # Some vision models' templates show only a list of parts, and drop a plain string.
        self._needs_parts = False
        question = [{"role": "user", "content": "probed_text"}]
        if "probed_text" not in self.probe(question):
            self._needs_parts = "probed_text" in self.probe(list(map(_with_text_part, question)))
        composed = self._unmarked_tokens()
        if composed:
            beginnings = any_of(filter(None, (_longest_beginning(token, literals) for token in composed)))
            partial = re.compile(rf"(?=(?:{beginnings.pattern})(?:\Z|[{{%]))")
            tokenizer.chat_template = _rewrite_all(
                original, lambda text: partial.sub(PARTIAL_MARK, controls.mark(text))
            )
            # Allow only the tokens that the probe chats produced. Otherwise a role named `end` would forge `<|end|>`.
            self._composed = re.compile(f"{PARTIAL_MARK}({any_of(composed).pattern})?")
        self.untraceable = self._unmarked_tokens() if composed else set()

    def apply(self, messages: list[Json], options: Json) -> str:
        variables = self._variables | options | self._budget
        if self._needs_parts:
            messages = list(map(_with_text_part, messages))
        try:
            prompt: str = self._tokenizer.apply_chat_template(messages, tokenize=False, **variables)
        except Exception as error:  # a template is a program, and may raise anything
            reason = self._controls.unmark(str(error)).replace(PARTIAL_MARK, "")
            raise ApiError(400, f"The model's chat template refused the messages: {reason}", "messages") from None
        if self._composed:
            return self._composed.sub(lambda match: self._controls.mark(match[1] or ""), prompt)
        return prompt

    def probe(self, messages: list[Json], **options: Any) -> str:
        """Renders a test chat. Returns "" if the template rejects it."""
        try:
            return self.apply(messages, {"add_generation_prompt": True} | options)
        except ApiError:
            return ""

    def _unmarked_tokens(self) -> set[str]:
        """The control tokens that come out unmarked, because the template concatenates them from parts."""
        prompts = (self.probe(messages, **options) for messages, options in _probe_chats())
        return {token for prompt in prompts for token in self._controls.pattern.findall(prompt)}


def _with_text_part(message: Json) -> Json:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _probe_chats() -> Iterator[tuple[list[Json], Json]]:
    """Test chats and options that exercise a template's branches."""

    def message(role: str, **fields: Any) -> Json:
        return {"role": role, "content": "text", **fields}

    question = message("user")
    for role in ROLES:
        yield [message(role), question], {}
        yield [question, message("assistant"), message(role)], {}

    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "text"}}}
    tools = [{"type": "function", "function": {"name": "name", "description": "text", "parameters": parameters}}]
    for thinks in (False, True):
        switches = {"enable_thinking": thinks, "thinking": thinks}
        answer = message("assistant", reasoning="text", reasoning_content="text", thinking="text")
        yield [question], switches | {"documents": [{"title": "text", "text": "text"}]}
        yield [question, answer], switches | {"add_generation_prompt": False}
        for arguments in ({"key": "text"}, "{}"):
            call = {"id": "123456789", "type": "function", "function": {"name": "name", "arguments": arguments}}
            calling = answer | {"content": "", "tool_calls": [call]}
            yield [question, calling, message("tool", tool_call_id=call["id"])], switches | {"tools": tools}


def _longest_beginning(token: str, literals: list[str]) -> str:
    """The longest prefix of `token` that ends a template literal, or precedes a format field in one."""
    joined = "{".join([*literals, ""])
    beginnings = (token[:length] for length in range(len(token) - 1, 0, -1))
    return next((text for text in beginnings if f"{text}{{" in joined or f"{text}%" in joined), "")


def _rewrite_all(templates: Templates, change: Callable[[str], str]) -> Templates:
    if isinstance(templates, dict):
        return {name: _rewrite(source, change) for name, source in templates.items()}
    return templates and _rewrite(templates, change)


def _rewrite(source: str, change: Callable[[str], str]) -> str:
    """Applies `change` to a template's text and string literals, and adds a counter to nested and macro loops."""
    with suppress(TemplateSyntaxError, UnicodeError):  # transformers then reports the error to each request
        return "".join(_rewritten_pieces(source, change))
    return source


def _rewritten_pieces(source: str, change: Callable[[str], str]) -> Iterator[str]:
    depth = 0
    keyword: str | None = ""  # of the current block; None until it has been read
    has_counter = False
    for _, kind, text in Environment(keep_trailing_newline=True).lex(source):
        if kind == "data":
            text = change(text)
        elif kind == "string":
            value = text[1:-1].encode("ascii", "backslashreplace").decode("unicode-escape")
            text = repr(change(value))
        elif kind == "block_begin":
            keyword = None
            if not has_counter:
                text += START_COUNTER
                has_counter = True
        elif kind == "name" and keyword is None:
            keyword = text
            depth += NESTING.get(text, 0)
        elif kind == "block_end" and keyword == "for" and depth > 1:
            text = COUNT_ITERATION + text
        if kind.endswith("_begin") and "-" in text[:3]:
            # restore the whitespace that the lexer dropped, which may have separated a `{` from the delimiter
            yield " "
        yield text
