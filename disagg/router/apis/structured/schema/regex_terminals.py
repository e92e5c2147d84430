"""Writes a parsed regex as a Lark terminal, for raw text or for the inside of a JSON string.

In JSON, each character has one allowed spelling, that of `json.dumps`. So intersection and negation mean the same on
the escaped text as on the value, and a look-ahead becomes an intersection with the rest of the regex. Only strings that
are constrained by length alone may use JSON's other escapes.
"""

from collections.abc import Callable
from functools import lru_cache

import regex

from disagg.router.apis.structured.schema.formats import HEX
from disagg.router.apis.structured.schema.lark_writer import ANY_BYTES, LarkWriter, quote
from disagg.router.apis.structured.schema.regex_syntax import (
    ANY_CHARACTER,
    Characters,
    Choice,
    LookAhead,
    Node,
    Repeat,
    Sequence,
    Special,
    UnreadableRegex,
    walk,
)
from disagg.router.apis.structured.syntax import write_json

ESCAPED_IN_JSON = "".join(map(chr, range(0x20))) + '"\\'
UNESCAPED_CLASS = r"[^\x00-\x1f\x22\x5c]"
# A \u escape's digits, excluding lone surrogates, which most JSON parsers reject.
CODE_POINT = rf"[0-9a-cA-CefEF]{HEX}{{3}}|[dD][0-7]{HEX}{{2}}|[dD][89abAB]{HEX}{{2}}\x5cu[dD][c-fC-F]{HEX}{{2}}"
JSON_CHARACTER = rf"(?:{UNESCAPED_CLASS}|\x5c(?:[\x22\x5c\x2fbfnrt]|u(?:{CODE_POINT})))"
ANYTHING = Repeat(ANY_CHARACTER, 0, None)
EMPTY = '""'
QUOTE = quote('"')


class RegexTerminals:
    """Converts regex trees to terminals, and calls `on_inexact` when a terminal allows more than its regex does.

    Under a negation (`is_negated`), approximations go the other way, so that no valid text is excluded.
    """

    def __init__(self, lark: LarkWriter, in_json: bool, on_inexact: Callable[[], None]) -> None:
        self.in_json = in_json
        self._lark = lark
        self._on_inexact = on_inexact
        self._lengths: dict[str, tuple[int, int | None]] = {}  # terminal -> (min, max), if it limits only the length

    def literal(self, text: str) -> str:
        return quote(write_json(text)[1:-1] if self.in_json else text)

    def of_length(self, least: int = 0, most: int | None = None) -> str:
        terminal = self._lark.terminal(f"/{self._plain(Repeat(ANY_CHARACTER, least, most), False)}/")
        self._lengths[terminal] = (least, most)
        return terminal

    def quoted(self, text: str) -> str:
        r"""A quoted JSON string. If only its length is constrained, every JSON escape is allowed.

        Without that, a model that starts to write `\u00e9` is forced into a control character, such as `\u000e`.
        """
        if text in self._lengths:
            least, most = self._lengths[text]
            text = f"/{JSON_CHARACTER}{{{least},{'' if most is None else most}}}/"
        return self._lark.terminal(f"{QUOTE} {text} {QUOTE}")

    def whole(self, tree: Node) -> str | None:
        """Text that the regex matches from its start to its end."""
        return self._followed_by(tree, EMPTY, True, False)

    def containing(self, tree: Node, is_negated: bool = False) -> str | None:
        """Text with a match anywhere in it, which is what `pattern` means in a schema."""
        anything = ANY_BYTES if is_negated else self.of_length()
        at_start = self._followed_by(tree, anything, True, is_negated)
        later = self._followed_by(tree, anything, False, is_negated)
        return self._lark.any_terminal([at_start, later and f"{self.of_length(1)} {later}"])

    def _followed_by(self, node: Node, rest: str | None, at_start: bool, is_negated: bool) -> str | None:
        if rest is None:
            return None
        if _is_plain(node):
            return self._lark.terminal(f"/{self._plain(node, is_negated)}/ {rest}")
        match node:
            case Special.START:
                return rest if at_start else None
            case Special.END:
                return (
                    EMPTY if rest in (EMPTY, ANY_BYTES, self.of_length()) else self._lark.terminal(f"{rest} & {EMPTY}")
                )
            case Choice(options):
                return self._lark.any_terminal(self._followed_by(each, rest, at_start, is_negated) for each in options)
            case Sequence(items):
                return self._sequence(items, rest, at_start, is_negated)
            case Repeat(item, 0, 1):
                return self._lark.any_terminal([self._followed_by(item, rest, at_start, is_negated), rest])
            case Repeat(Sequence((LookAhead(banned, True), Characters() as step)), 0 | 1 as least, None) if (
                rest == EMPTY and not _has_start_anchor(banned)
            ):  # the idiom for text without a word: ((?!word).)*$
                allowed = self._plain(Repeat(step, least, None), is_negated)
                found = self.containing(banned, not is_negated)
                return self._lark.terminal(f"/{allowed}/ & ~{found}" if found else f"/{allowed}/")
            case LookAhead(item, is_negative):
                ahead = self._followed_by(item, ANY_BYTES, at_start, is_negated != is_negative)
                if ahead is None:
                    return rest if is_negative else None
                return self._lark.terminal(f"{rest} & {'~' if is_negative else ''}{ahead}")
        self._on_inexact()
        return None if is_negated else self._followed_by(_relaxed(node), rest, at_start, is_negated)

    def _sequence(self, items: tuple[Node, ...], rest: str | None, at_start: bool, is_negated: bool) -> str | None:
        runs: list[Node] = []  # neighbouring plain items become one regex
        for item in items:
            if runs and _is_plain(item) and isinstance(runs[-1], Sequence) and _is_plain(runs[-1]):
                runs[-1] = Sequence((*runs[-1].items, item))
            else:
                runs.append(Sequence((item,)) if _is_plain(item) else item)
        for index in reversed(range(len(runs))):
            is_first = at_start and not any(map(_always_consumes, runs[:index]))
            if is_first and _has_start_anchor(runs[index]) and any(map(_may_consume, runs[:index])):
                self._on_inexact()  # whether this is the start depends on the text
                is_first = not is_negated
            rest = self._followed_by(runs[index], rest, is_first, is_negated)
        return rest

    def _plain(self, node: Node, is_wide: bool) -> str:
        """A regex with no anchors or look-arounds, in Rust's syntax."""
        match node:
            case Characters(narrow, wide):
                characters = wide if is_wide else narrow
                return _escaped_class(characters) if self.in_json else characters
            case Sequence(items):
                return f"(?:{''.join(self._plain(item, is_wide) for item in items)})"
            case Choice(options):
                return f"(?:{'|'.join(self._plain(option, is_wide) for option in options)})"
        assert isinstance(node, Repeat)
        return f"(?:{self._plain(node.item, is_wide)}{{{node.least},{'' if node.most is None else node.most}}})"


def _has_start_anchor(node: Node) -> bool:
    return Special.START in walk(node)


@lru_cache(maxsize=4096)
def members_among(characters: str, candidates: str) -> str:
    """The candidates that are in the class."""
    try:
        return "".join(regex.findall(f"(?V1){characters}", candidates))
    except regex.error:
        raise UnreadableRegex from None


def _escaped_class(characters: str) -> str:
    escaped = members_among(characters, ESCAPED_IN_JSON)
    if not escaped:
        return characters
    flags = "?i" if characters.startswith("(?i:") else "?"
    bare = characters[4:-1] if flags == "?i" else characters
    escapes = "|".join(
        write_json(character)[2:-1].replace("\\", r"\x5c").replace('"', r"\x22") for character in escaped
    )
    return rf"(?:({flags}:[{bare}&&{UNESCAPED_CLASS}])|\x5c(?:{escapes}))"


def _is_plain(node: Node) -> bool:
    return not any(isinstance(each, Special | LookAhead) for each in walk(node))


def _may_consume(node: Node) -> bool:
    return any(isinstance(each, Characters) for each in walk(_relaxed(node)))


def _always_consumes(node: Node) -> bool:
    match node:
        case Sequence(items):
            return any(map(_always_consumes, items))
        case Choice(options):
            return all(map(_always_consumes, options))
        case Repeat(item, least):
            return least > 0 and _always_consumes(item)
    return isinstance(node, Characters)


def _relaxed(node: Node) -> Node:
    """An over-approximation of the regex, with no anchors, look-arounds or back-references."""
    match node:
        case Sequence(items):
            return Sequence(tuple(map(_relaxed, items)))
        case Choice(options):
            return Choice(tuple(map(_relaxed, options)))
        case Repeat(item, least, most):
            return Repeat(_relaxed(item), least, most)
        case Characters():
            return node
    return ANYTHING if node is Special.BACK_REFERENCE else Sequence(())
