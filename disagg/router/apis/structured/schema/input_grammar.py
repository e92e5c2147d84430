"""Constrains a custom tool's `input` to the tool's Lark grammar or regex, either raw or escaped for JSON.

A non-recursive grammar, such as Codex's for apply_patch, becomes a single terminal, which is always safe. A recursive
one keeps its separate lexemes, which llguidance's greedy lexer may confuse: the backslash of `\\n` with that of `\\"`,
or the `<` of an end tag with more text. Where that could happen, the input is unconstrained and validated at the end.
"""

import json
import re
from collections.abc import Callable

from llguidance import regex_to_lark

from disagg.router.apis.structured.options import InputGrammar
from disagg.router.apis.structured.schema.final_check import input_check
from disagg.router.apis.structured.schema.lark_writer import (
    ANY_TEXT,
    NO_TEXT,
    LarkWriter,
    grammar_error,
    quote,
    refusal,
)
from disagg.router.apis.structured.schema.regex_syntax import (
    Characters,
    Node,
    UnreadableRegex,
    literal_regex,
    parse_regex,
    walk,
)
from disagg.router.apis.structured.schema.regex_terminals import ESCAPED_IN_JSON, RegexTerminals, members_among
from disagg.router.apis.structured.schema.tag_grammar import TagWriter
from disagg.router.apis.structured.syntax import ToolSyntax

STRING = r'"(?:\\.|[^"\\\n])*"'
TOKEN = re.compile(
    rf"(?P<skip>[ \t\r]+|(?://|#)[^\n]*|->[ \t]*[\w-]+)|(?P<first>{STRING})[ \t]*\.\.[ \t]*(?P<last>{STRING})"
    rf"|(?P<string>{STRING})(?P<ignore_case>i?)|/(?P<regex>(?:\\.|[^/\\])+)/(?P<flags>[imslux]*)"
    r"|^[ \t]*%import[ \t]+common(?P<imports>[^\n#/]*)|(?P<ignore>%ignore)"
    r"|(?P<defined>[?!]?[A-Za-z_][\w-]*)(?:\.-?\d+)?[ \t]*:(?!:)|(?P<name>[A-Za-z_][\w-]*)(?!\[[^\]]*\][ \t]*:)"
    r"|(?P<operator>~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?|\{[\d, ]+\}|[\n()\[\]|*+?])",
    re.MULTILINE,
)
DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
EXPONENT = "[eE][+-]?[0-9]+"
FLOAT = f"(?:[0-9]+{EXPONENT}|{DECIMAL}(?:{EXPONENT})?)"
COMMON = {  # the terminals of Lark's `common` module
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": DECIMAL,
    "FLOAT": FLOAT,
    "SIGNED_FLOAT": f"[+-]?{FLOAT}",
    "NUMBER": f"{FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:\\.|[^\\"])*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[\t ]+",
    "WS": r"[\t\n\f\r ]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
}
IGNORE = "%ignore"
Piece = str | Node  # a name, an operator, or the regex of a literal
Definitions = list[tuple[str, list[Piece]]]


class CustomInput:
    def __init__(self, lark: LarkWriter, grammar: InputGrammar, param: str) -> None:
        self.check: bytes | None = None
        self._lark = lark
        self._source = grammar.definition
        if grammar.syntax == "regex":
            self._source = f"start: /{regex_to_lark(grammar.definition, use_ascii='d')}/"
        if error := grammar_error({"lark_grammar": self._source}):
            raise refusal(param, f"its {grammar.syntax} grammar is invalid: {error}")
        try:
            self._definitions = _read_lark(self._source)
        except UnreadableRegex:
            self._definitions = []

    def arguments(self, syntax: ToolSyntax) -> str:
        return self._in_tags(TagWriter(self._lark, syntax)) if syntax.parameter else self._in_json()

    def _in_json(self) -> str:
        opening, closing = r'/\{[ \n]{0,8}"input": ?"/', r'/"[ \n]{0,8}\}/'
        spelling = RegexTerminals(self._lark, True, self._needs_check)
        text = self._as_terminal(spelling)
        if not text and self._definitions and len(self._members_among(ESCAPED_IN_JSON)) <= 1:
            return f"{opening} {self._as_subgrammar(in_json=True)} {closing}"
        if not text:
            self._needs_check()
        return self._lark.terminal(f"{opening} {text or spelling.of_length()} {closing}")

    def _in_tags(self, tags: TagWriter) -> str:
        opening = tags.opening("input", tags.string_mark)
        if text := self._as_terminal(RegexTerminals(self._lark, False, self._needs_check)):
            return f"{opening} {tags.closed(text)}"
        self._needs_check()
        is_unmistakable = self._lark.begins_with_special_token(tags.after)
        if self._definitions and (is_unmistakable or not self._members_among("<")):
            # The input's last lexeme may already have consumed the newline before the end tag.
            ending = f"({self._lark.literal(tags.after)} | {self._lark.literal(tags.after.lstrip())})"
            return f"{opening} {self._as_subgrammar(in_json=False)} {ending}"
        return f"{opening} {tags.closed(ANY_TEXT)}"

    def _as_terminal(self, spelling: RegexTerminals) -> str | None:
        """The grammar as one terminal. None if it is recursive or uses %ignore."""
        bodies = dict(self._definitions)
        if not bodies or IGNORE in bodies:
            return None
        terminals: dict[str, str | None] = {}

        def terminal_of(name: str) -> str | None:
            if name not in terminals:
                terminals[name] = None
                expression = _spelled(
                    bodies[name], spelling, lambda each: terminal_of(each) if each in bodies else each
                )
                terminals[name] = expression and self._lark.terminal(expression)
            return terminals[name]

        return terminal_of("start")

    def _as_subgrammar(self, in_json: bool) -> str:
        lark = LarkWriter({})
        spelling = RegexTerminals(lark, in_json, self._needs_check)
        names = {name: lark.reserve("T" if name.isupper() else "rule") for name, _ in self._definitions}
        ignored = []
        for name, body in self._definitions:
            expression = _spelled(body, spelling, lambda each: names.get(each, each)) or NO_TEXT
            if name == IGNORE:
                ignored.append(f"\n{IGNORE} {lark.terminal(expression)}")
            else:
                lark.define(names[name], expression)
        return self._lark.subgrammar({"lark_grammar": lark.as_lark(names["start"] + "".join(ignored))})

    def _members_among(self, candidates: str) -> set[str]:
        """The distinct non-empty subsets of `candidates` that the grammar's character classes match."""
        trees = [piece for _, body in self._definitions for piece in body if not isinstance(piece, str)]
        classes = {node.narrow for tree in trees for node in walk(tree) if isinstance(node, Characters)}
        return {members_among(each, candidates) for each in classes} - {""}

    def _needs_check(self) -> None:
        self.check = input_check(self._source)


def _spelled(body: list[Piece], spelling: RegexTerminals, name_of: Callable[[str], str | None]) -> str | None:
    pieces = [name_of(piece) if isinstance(piece, str) else spelling.whole(piece) or NO_TEXT for piece in body]
    return None if None in pieces else " ".join(filter(None, pieces)) or quote("")


def _read_lark(source: str) -> Definitions:
    """Parses a Lark grammar. Raises UnreadableRegex on llguidance's extensions, such as %json and lazy lexemes."""
    definitions: Definitions = []
    position = 0
    while position < len(source):
        token = TOKEN.match(source, position)
        if not token:
            raise UnreadableRegex
        position = token.end()
        if token["imports"]:
            definitions += _imported(token["imports"])
        elif token["defined"] or token["ignore"]:
            definitions.append((token["ignore"] or token["defined"].lstrip("?!"), []))
        elif not token["skip"] and token[0] != "\n":
            definitions[-1][1].append(_piece(token))
    return definitions


def _imported(clause: str) -> Definitions:
    names = re.findall(r"\w+", clause)
    pairs = [(names[0], names[1])] if "->" in clause else [(name, name) for name in names]
    if any(name not in COMMON for name, _ in pairs):
        raise UnreadableRegex
    return [(alias, [parse_regex(COMMON[name], is_rust=True)]) for name, alias in pairs]


def _piece(token: re.Match[str]) -> Piece:
    try:
        if token["first"]:
            first, last = (f"\\U{ord(json.loads(token[end])):08x}" for end in ("first", "last"))
            return parse_regex(f"[{first}-{last}]")
        if token["string"]:
            return literal_regex(json.loads(token["string"]), bool(token["ignore_case"]))
    except ValueError:
        raise UnreadableRegex from None
    if not token["regex"]:
        return token[0]
    tree = parse_regex(token["regex"], token["flags"], is_rust=True)
    for node in walk(tree):
        if isinstance(node, Characters):
            members_among(node.narrow, ESCAPED_IN_JSON)  # raises if Python cannot parse this Rust character class
    return tree
