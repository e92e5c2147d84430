"""Parses a JavaScript, Python or Rust regex into a tree.

None of our dependencies exposes its parse tree, and we need one: llguidance supports no look-aheads, and cannot
JSON-escape a regex inside a Lark grammar.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class UnreadableRegex(Exception):
    """The regex is malformed, or uses syntax that this parser does not support."""


class Characters(NamedTuple):
    """A character class, in syntax that both Rust and Python's `regex` module accept.

    Dialects disagree on what `\\d`, `\\w`, `\\s` and `.` match, and a schema does not say which one will validate it.
    """

    narrow: str  # what it matches in every dialect
    wide: str  # what it matches in any of them


@dataclass(frozen=True)
class Sequence:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    options: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class LookAhead:
    item: "Node"
    is_negative: bool


class Special(Enum):
    START = auto()
    END = auto()
    ASSERTION = auto()  # a look-behind or a word boundary, which a grammar cannot enforce
    BACK_REFERENCE = auto()  # likewise


Node = Characters | Sequence | Choice | Repeat | LookAhead | Special

ANY_CHARACTER = Characters(r"[\s\S]", r"[\s\S]")
DOT = Characters(r"[^\n\r\u2028\u2029]", r"[^\n]")
SHORTHANDS = {
    "d": Characters("[0-9]", r"[\d]"),
    "w": Characters("[0-9A-Za-z_]", r"[\w\p{N}]"),
    "s": Characters(r"[\t-\r ]", r"[\s\x1c-\x1f\ufeff]"),
}
CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "a": "\a", "0": "\0", "b": "\b"}
ESCAPED_SPECIALS = {"A": Special.START, "Z": Special.END, "z": Special.END} | dict.fromkeys("bB", Special.ASSERTION)
QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse_regex(pattern: str, flags: str = "", is_rust: bool = False) -> Node:
    parser = _Parser(pattern, flags, is_rust)
    tree = parser.choice()
    if parser.position < len(pattern):
        raise UnreadableRegex
    return tree


def literal_regex(text: str, ignore_case: bool = False) -> Node:
    return parse_regex("".join(map(_spell, text)), "i" if ignore_case else "")


def without_look_aheads(node: Node) -> Node:
    match node:
        case Sequence(items):
            return Sequence(tuple(map(without_look_aheads, items)))
        case Choice(options):
            return Choice(tuple(map(without_look_aheads, options)))
        case Repeat(item, least, most):
            return Repeat(without_look_aheads(item), least, most)
    return Sequence(()) if isinstance(node, LookAhead) else node


def children(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Sequence | Choice):
        return node.items if isinstance(node, Sequence) else node.options
    return (node.item,) if isinstance(node, Repeat | LookAhead) else ()


def walk(node: Node) -> list[Node]:
    nodes = [node]
    for each in nodes:
        nodes += children(each)
    return nodes


class _Parser:
    def __init__(self, pattern: str, flags: str, is_rust: bool) -> None:
        self.position = 0
        self._pattern = pattern
        self._is_rust = is_rust
        self._flags: set[str] = set()
        self._set_flags(flags, "")

    def choice(self) -> Node:
        options = [self._sequence()]
        while self._take(r"\|"):
            options.append(self._sequence())
        return options[0] if len(options) == 1 else Choice(tuple(options))

    def _sequence(self) -> Node:
        items = []
        while self._pattern[self.position : self.position + 1] not in ("", "|", ")"):
            item = self._atom()
            if match := self._take(r"([*+?])\??"):
                item = Repeat(item, *QUANTIFIERS[match[1]])
            elif match := self._take(r"\{(\d{1,9})(,?)(\d{0,9})\}\??"):
                most = int(match[3]) if match[3] else None if match[2] else int(match[1])
                item = Repeat(item, int(match[1]), most)
            items.append(item)
        return items[0] if len(items) == 1 else Sequence(tuple(items))

    def _atom(self) -> Node:
        if self._take(r"\("):
            return self._group()
        if match := self._take(r"[$^]"):
            return Special.START if match[0] == "^" else Special.END
        if match := self._take(r"\\([AZzbB])"):
            return ESCAPED_SPECIALS[match[1]]
        if self._take(r"\\[1-9]\d?|\\k<\w+>"):
            return Special.BACK_REFERENCE
        if self._take(r"[*+?]|\{,\d+\}"):  # possessive, or a quantifier in only some dialects
            raise UnreadableRegex
        if self._take(r"\."):
            dot = Characters(DOT.wide, DOT.wide) if self._is_rust else DOT
            return ANY_CHARACTER if "s" in self._flags else dot
        found = self._class() if self._take(r"\[") else self._member()
        return Characters(*(f"(?i:{each})" for each in found)) if "i" in self._flags else found

    def _group(self) -> Node:
        if match := self._take(r"\?([a-z]*)-?([a-z]*)\)"):
            self._set_flags(match[1], match[2])
            return Sequence(())
        if self._take(r"\?P=\w+\)"):
            return Special.BACK_REFERENCE
        outer_flags = self._flags
        look = self._take(r"\?(<?)([=!])")
        if not look and (match := self._take(r"\?([a-z]*)-?([a-z]*):|\?P?<\w+>")):
            self._set_flags(match[1] or "", match[2] or "")
        inner = self.choice()
        self._flags = outer_flags
        if not self._take(r"\)"):
            raise UnreadableRegex
        if look:
            return Special.ASSERTION if look[1] else LookAhead(inner, look[2] == "!")
        return inner

    def _set_flags(self, added: str, removed: str) -> None:
        if set(added) - set("isu"):
            raise UnreadableRegex
        self._flags = (self._flags | set(added)) - set(removed)

    def _class(self) -> Characters:
        if not self._is_rust and self._take(r"\^\](?![^\[]*\])"):  # JavaScript's [^]
            return ANY_CHARACTER
        is_negated = self._take(r"\^")
        members: list[Characters] = []
        while not (members and self._take(r"\]")):
            if match := self._take(r"\[:[a-z]+:\]" + ("|&&|--|~~" if self._is_rust else "")):
                member = Characters(match[0], match[0])
            elif self._is_rust and self._take(r"\["):
                member = self._class()
            else:
                member = self._member()
                if not member.narrow.startswith("[") and self._take(r"-(?![\]]|\\[dwsDWSpP]|-\[)"):
                    span = f"{member.narrow}-{self._member().narrow}"
                    member = Characters(span, span)
            members.append(member)
        narrow, wide = ("".join(each) for each in zip(*members, strict=True))
        return Characters(f"[^{wide}]", f"[^{narrow}]") if is_negated else Characters(f"[{narrow}]", f"[{wide}]")

    def _member(self) -> Characters:
        if match := self._take(r"\\[pP](?:\{[\w= ]+\}|[A-Z])" + (r"|\\[dwsDWS]" if self._is_rust else "")):
            return Characters(f"[{match[0]}]", f"[{match[0]}]")
        if match := self._take(r"\\([dwsDWS])"):
            narrow, wide = SHORTHANDS[match[1].lower()]
            return Characters(narrow, wide) if match[1].islower() else Characters(f"[^{wide}]", f"[^{narrow}]")
        spelled = _spell(self._character())
        return Characters(spelled, spelled)

    def _character(self) -> str:
        if match := self._take(r"(?i)\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})"):
            return bytes.fromhex(match[1] + match[2]).decode("utf-16-be")
        if match := self._take(r"\\[xuU]\{(H{1,6})\}|\\x(HH)|\\u(H{4})|\\U(H{8})".replace("H", "[0-9a-fA-F]")):
            code = int(match[match.lastindex or 0], 16)
            if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
                raise UnreadableRegex
            return chr(code)
        if match := self._take(r"\\([nrtfvab]|0(?!\d))"):
            return CONTROLS[match[1]]
        if match := self._take(r"\\[^0-9A-Za-z]|[^\\]"):
            return match[0][-1]
        raise UnreadableRegex

    def _take(self, token: str) -> re.Match[str] | None:
        match = re.compile(token).match(self._pattern, self.position)
        if match:
            self.position = match.end()
        return match


def _spell(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    code = ord(character)
    return f"\\x{code:02x}" if code < 0x80 else f"\\U{code:08x}"
