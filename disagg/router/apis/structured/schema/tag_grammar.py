"""Compiles a tool's schema to Lark rules, for the syntaxes that write each argument between XML-style tags.

In those, a string is raw text and any other value is JSON. `arguments.read_tags` must parse back the value that the
grammar meant, so a raw string must not look like a value of another type that its parameter allows.
"""

from disagg.router.apis.structured.schema.cleaning import Schema
from disagg.router.apis.structured.schema.json_grammar import JsonGrammar
from disagg.router.apis.structured.schema.lark_writer import ANY_BYTES, ANY_TEXT, LarkWriter, quote
from disagg.router.apis.structured.schema.parameter_types import TYPE_NAMES, ParameterTypes, ValueType
from disagg.router.apis.structured.schema.scalar_grammar import STRING_KEYWORDS
from disagg.router.apis.structured.schema.shapes import Shape
from disagg.router.apis.structured.syntax import ToolSyntax

KEY = r'/[^<>"\n]+/'
SPACE = r"[ \t\r\n]*"
# Text that `read_tags` may read as a value of each kind
LOOKALIKES = {
    "null": f"(null|None){SPACE}",
    "boolean": f"([tT]rue|[fF]alse){SPACE}",
    "integer": f"-?(0|[1-9][0-9]*){SPACE}",
    "number": rf"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?{SPACE}",
}
OPENINGS = {"array": "[", "object": "{"}  # a string that starts with one of these would be ambiguous with JSON


class TagWriter:
    """Writes the tags of one syntax around keys and values."""

    def __init__(self, lark: LarkWriter, syntax: ToolSyntax) -> None:
        assert syntax.parameter
        self.string_mark, self.json_mark = syntax.type_marks
        self._before, self._between, self.after = syntax.parameter
        self.end_tag = self.after.strip()
        self._lead, _, self._trail = self.after.partition(self.end_tag)
        self._lark = lark

    def opening(self, name: str, mark: str) -> str:
        return self._lark.literal(self._before + name + self._between + mark)

    def opening_with_any_of(self, keys: str, mark: str) -> str:
        return self._lark.between(self._before, keys, self._between + mark)

    def closed(self, terminal: str) -> str:
        """A value that is one terminal, with its end tag."""
        if terminal != ANY_TEXT:
            terminal = f"{self._lark.without([self.end_tag], terminal)} {quote(self._lead)}"
        return f"{self._lark.text_until(self.end_tag, terminal)} {self._lark.literal(self._trail)}"

    def closed_rule(self, rule: str) -> str:
        return f"{rule} {self._lark.literal(self.after)}"


class TagGrammar:
    def __init__(self, lark: LarkWriter, syntax: ToolSyntax, grammar: JsonGrammar, types: ParameterTypes) -> None:
        self._lark = lark
        self._tags = TagWriter(lark, syntax)
        self._json = grammar
        self._finder = grammar.finder
        self._types = types

    def arguments(self) -> str | None:
        """An expression for the arguments, in the schema's order. None if the schema is unsatisfiable."""
        options = [self._object(shape) for shape in self._finder.shapes([self._finder.root, {"type": "object"}])]
        return " | ".join(filter(None, options)) or None

    def _object(self, shape: Shape) -> str | None:
        if any(shape.each(keyword) for keyword in ("minProperties", "maxProperties", "not", "enum", "const")):
            self._finder.needs_check()
        members = self._json.members(shape)
        parts = []
        for name, schemas, is_required in members:
            values = self._values(schemas, self._types.of(name))
            if values:
                tagged = " | ".join(f"{self._tags.opening(name, mark)} {value}" for mark, value in values)
                parts.append(f"({tagged}){'' if is_required else '?'}")
            elif is_required:
                return None
        # JSON Schema allows other properties by default, but a tool that lists its parameters means only those.
        if not shape.each("properties") or shape.each("additionalProperties") or shape.each("patternProperties"):
            taken = [*(member.name for member in members), *self._types.named]
            others = [
                f"{self._tags.opening_with_any_of(readable, mark)} {value}"
                for keys, schemas in self._json.other_members(shape, taken, self._json.scalars.raw)
                if (readable := self._json.scalars.narrowed(keys, [KEY]))
                for mark, value in self._values(schemas, self._types.other)
            ]
            if others:
                parts.append(f"({' | '.join(others)}){'+' if shape.at_least('minProperties') > len(members) else '*'}")
        return " ".join(parts) or '""'

    def _values(self, schemas: list[Schema], read_as: ValueType) -> list[tuple[str, str]]:
        """The alternatives for a value, as (type marker, expression including the end tag)."""
        tags, shapes = self._tags, self._finder.shapes(schemas)
        has_marks = bool(tags.string_mark)
        is_free_text = "string" in read_as.kinds and any(_is_free(shape, "string") for shape in shapes)
        # The kinds that free text could be parsed as, giving a value that the schema rejects.
        risky = [kind for kind in read_as.kinds - {"string"} if not any(_is_free(s, kind) for s in shapes)]
        if is_free_text and not has_marks and not risky:
            return [("", tags.closed(ANY_TEXT))]

        terminals: list[str] = []
        rules: list[str] = []
        for shape in shapes:
            more_terminals, more_rules = self._json.other_than_text(shape, read_as.kinds)
            terminals += more_terminals
            rules += more_rules
        texts = [self._text(shape, read_as, has_marks) for shape in shapes if "string" in read_as.kinds]
        text = ANY_TEXT if is_free_text and has_marks else self._lark.any_terminal(texts)
        if not has_marks:  # merge into one terminal, or the lexer could not tell 12 from 12th
            text, terminals = self._lark.any_terminal([text, *terminals]), []
        values = [(tags.string_mark, tags.closed(text))] if text else []
        if scalar := self._lark.any_terminal(terminals):
            values.append((tags.json_mark, tags.closed(scalar)))
        return values + [(tags.json_mark, tags.closed_rule(f"({rule})")) for rule in rules]

    def _text(self, shape: Shape, read_as: ValueType, has_marks: bool) -> str | None:
        scalars = self._json.scalars
        text = scalars.text(shape, scalars.raw)
        others = [f"/{pattern}/" for kind, pattern in LOOKALIKES.items() if kind in read_as.kinds]
        others += [f"{quote(opening)} {ANY_BYTES}" for kind, opening in OPENINGS.items() if kind in read_as.kinds]
        if not text or has_marks or not others:
            return text
        unmistakable = scalars.narrowed(text, [f"~(/{SPACE}/ ({' | '.join(others)}))"])
        listed = [quote(each) for each in self._finder.constants(shape) or () if each in list(read_as.lookalikes)]
        return self._lark.any_terminal([unmistakable, *listed])


def _is_free(shape: Shape, kind: str) -> bool:
    """Whether the shape allows every value of this kind."""
    keywords = {keyword for part in shape.parts for keyword in part} - {"type"}
    if kind == "string":
        keywords &= set(STRING_KEYWORDS)
    elif kind in ("null", "boolean"):
        keywords &= {"const", "enum", "not"}
    elif shape.kinds != TYPE_NAMES:  # use the JSON grammar for these, which bounds a number's length
        return False
    return kind in shape.kinds and not keywords
