"""Prevents a client's text from injecting control tokens, such as <|im_start|>, into a chat prompt.

The template's own control tokens are marked, and only marked ones are tokenized as such. So it does not matter how a
client's text came to spell one: whole, in two parts, through a template's filter or through a normalizer.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby

from disagg.router.apis.structured.syntax import REASONING_SYNTAXES, TOOL_SYNTAXES
from disagg.router.errors import Json

# A mark replaces a trusted token's last character, so lengths and slices such as `content[7:]` are unchanged. Marks are
# lone surrogates, which no client can send, since our JSON parser rejects them.
FIRST_MARK = 0xD800
ANY_MARK = re.compile("[\ud800-\udfff]")

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
REASONING_LITERALS = "\n".join(text for syntax in REASONING_SYNTAXES for text in syntax.literals)
CALL_LITERALS = "\n".join(text for syntax in TOOL_SYNTAXES for text in syntax.literals)
CODE_TAGS = {"<code>", "</code>"}  # plain HTML, unless the template uses them, as SmolLM3's does for Python calls

# Recognize control tokens that are not flagged special. Added tokens of whitespace or punctuation do not match.
BRACKETED = re.compile(r"[<\[｜◁].*\w.*[>\]｜▷]")
BARRED = re.compile(r"<[|｜].+>|<.+[|｜]>")
# For models with an unknown syntax, guess a token's purpose from its name.
NAMES_REASONING = re.compile("think|thought|reasoning", re.IGNORECASE)
NAMES_CALL = re.compile("(tool|function).?call", re.IGNORECASE)
NAMES_TURN = re.compile("system|developer|user|assistant|observation|response|result|output", re.IGNORECASE)


class MarkedText(str):
    """A rendered chat prompt, in which only the marked control tokens are real."""


class ControlTokens:
    def __init__(self, added_tokens: Mapping[str, bool], template: str, stop_tokens: Iterable[str] = ()) -> None:
        """`added_tokens` maps each added token to whether it is flagged special."""
        stops = set(stop_tokens)
        self.spellings = {
            token
            for token, is_special in added_tokens.items()
            if token.strip() and (is_special or token in stops or _is_marker(token, template))
        }
        self.pattern = any_of(self.spellings)
        last_characters = sorted({token[-1] for token in self.spellings})
        self._marks = {character: chr(FIRST_MARK + index) for index, character in enumerate(last_characters)}

        # In gpt-oss's format, one answer has several messages, separated by the same tokens that delimit turns.
        channels = [syntax for syntax in REASONING_SYNTAXES if syntax.channel_markers]
        between_turns = {token for syntax in channels for token in self.pattern.findall(syntax.end)}
        next_messages = [
            syntax.end + header
            for syntax in channels
            if (channel := self.pattern.match(syntax.start))
            for header in (" to=", channel[0])
        ]
        in_answers = {token for token in self.spellings - stops - between_turns if not NAMES_TURN.search(token)}
        of_reasoning = {token for token in in_answers if _is_used(token, REASONING_LITERALS, NAMES_REASONING)}
        of_calls = {token for token in in_answers if _is_used(token, CALL_LITERALS, NAMES_CALL) or token in CODE_TAGS}
        self._in_content = any_of([*of_reasoning, *of_calls, *next_messages])
        self._in_reasoning = any_of(of_calls - of_reasoning)  # models draft tool calls in their reasoning

    def mark(self, trusted: str) -> str:
        """Marks every control token in trusted text, which must come from the template or from us."""
        return self.pattern.sub(lambda token: token[0][:-1] + self._marks[token[0][-1]], trusted)

    def unmark(self, text: str) -> str:
        for character, mark in self._marks.items():
            text = text.replace(mark, character)
        return text

    def find_marks(self, text: str) -> list[int]:
        """The positions of all marks. One search per mark is several times faster than one for ANY_MARK."""
        return sorted(match.start() for mark in self._marks.values() for match in re.finditer(mark, text))

    def mark_answer(self, text: str, is_reasoning: bool = False) -> str:
        """Marks the tokens that a model may write within its own turn: reasoning and tool-call markers."""
        pattern = self._in_reasoning if is_reasoning else self._in_content
        return pattern.sub(lambda marker: self.mark(marker[0]), text)

    def mark_message(self, message: Json) -> Json:
        """Applies `mark_answer` to an assistant message. Other roles have no trusted tokens."""
        if message.get("role") != "assistant":
            return message
        fields = [name for name in ("content", *REASONING_FIELDS) if isinstance(message.get(name), str)]
        return message | {name: self.mark_answer(message[name], name != "content") for name in fields}


def _is_marker(token: str, template: str) -> bool:
    if BARRED.fullmatch(token):
        return True
    uses = [(template, NAMES_TURN), (REASONING_LITERALS, NAMES_REASONING), (CALL_LITERALS, NAMES_CALL)]
    return bool(BRACKETED.fullmatch(token)) and any(_is_used(token, *use) for use in uses)


def _is_used(token: str, literals: str, name: re.Pattern[str]) -> bool:
    return token in literals or bool(name.search(token))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A regex for the longest of `texts`. Built as a trie, or `re` would try every reserved token at each `<`."""

    def trie(ends: list[str]) -> str:
        groups = groupby(filter(None, ends), lambda end: end[0])
        branches = [re.escape(first) + trie([end[1:] for end in group]) for first, group in groups]
        if branches and "" in ends:
            branches.append("")
        return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)

    return re.compile(trie(sorted(set(texts))) or "(?!)")
