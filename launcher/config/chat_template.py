"""--chat-template: a path or, as in vLLM, the template's text."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, StringConstraints

from topology.errors import Refused

JINJA_SYNTAX = re.compile(r"\{[{%]")
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")  # a transformers extension that only marks a span


def _is_literal(value: str) -> bool:
    return bool(JINJA_SYNTAX.search(value)) and not os.path.exists(value)


def _absolute_if_path(value: str) -> str:
    """A path must be absolute, because `apply` and the launcher have different working directories."""
    return value if _is_literal(value) else os.path.abspath(os.path.expanduser(value.strip()))


ChatTemplateOption = Annotated[
    str, StringConstraints(strip_whitespace=False, min_length=1), AfterValidator(_absolute_if_path)
]


def read_chat_template(value: str) -> str:
    """The template's text. Raises Refused unless it compiles."""
    if _is_literal(value):
        return _checked(value, "--chat-template")
    try:
        text = Path(value).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Refused(f"Cannot read --chat-template {value}: {error.strerror}. Give it a Jinja file.") from None
    except ValueError:
        raise Refused(f"--chat-template {value} is not UTF-8 text; save it as UTF-8.") from None
    return _checked(text, f"--chat-template {value}")


def _checked(text: str, source: str) -> str:
    from jinja2 import Environment, TemplateSyntaxError  # slow to import, and most commands do not need it

    if "\0" in text:  # as in UTF-16 with no byte-order mark
        raise Refused(f"{source} is not UTF-8 text; save it as UTF-8.")
    if re.match(r'\s*\{\s*"', text):
        raise Refused(f"{source} is JSON. Give a file that holds only the template, such as chat_template.jinja.")
    if not JINJA_SYNTAX.search(text):
        raise Refused(f"{source} has no Jinja in it, so it would leave every message out. Give it a chat template.")
    try:
        Environment(extensions=["jinja2.ext.loopcontrols"]).from_string(GENERATION_TAG.sub(r"\1with", text))
    except TemplateSyntaxError as error:
        raise Refused(f"{source}, line {error.lineno}: not valid Jinja: {str(error.message).rstrip('.')}.") from None
    except (SyntaxError, RecursionError) as error:  # from the Python that Jinja generates
        raise Refused(f"{source} is not valid Jinja: {error}.") from None
    return text
