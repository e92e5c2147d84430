"""Carries a chat's images through its template.

Messages are joined, reordered and wrapped as plain text, in which each image is a mark that no client can write (see
control_tokens.py). Just before the template runs, the marks become the image parts that it expects.
"""

import re
from collections.abc import Callable

from disagg.router.apis.text.control_tokens import ControlTokens, MarkedText
from disagg.router.errors import ApiError, Json

IMAGE_MARK = re.compile("\udffe(\\d+)\udffe")
ImageTexts = Callable[[list[int]], list[str]]  # from the indices of images to the text that stands for each
_CALL = {"id": "123456789", "type": "function", "function": {"name": "name", "arguments": {}}}
_QUESTION = {"role": "user", "content": "text"}
# For each role: the messages before and after one of its own, in a chat that templates accept.
PROBE_CONTEXTS: dict[str, tuple[list[Json], list[Json]]] = {
    "system": ([], [_QUESTION]),
    "user": ([], []),
    "assistant": ([_QUESTION], [_QUESTION]),
    "tool": ([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], []),
}


def image_mark(index: int) -> str:
    return f"\udffe{index}\udffe"


class TemplateImages:
    """One chat template's way with images."""

    def __init__(self, probe: Callable[[list[Json]], str], controls: ControlTokens, token: str, inline: str) -> None:
        """`token` is the template's placeholder for an image, and `inline` is that with the tokens around it."""
        self._controls = controls
        self._token, self._inline = controls.mark(token), controls.mark(inline)
        parts = [{"type": "image"}, {"type": "text", "text": "text"}]
        # For the other roles, the template would refuse an image or drop it. There we write it into the text.
        self._roles_with_parts = {
            role
            for role, (before, after) in PROBE_CONTEXTS.items()
            if self._token in probe([*before, {"role": role, "content": parts, "tool_call_id": _CALL["id"]}, *after])
        }

    def render(self, messages: list[Json], apply: Callable[[list[Json]], str], texts: ImageTexts) -> MarkedText:
        """Runs the template with `apply`, and replaces each placeholder by its image's own text."""
        order = [int(index) for message in messages for index in IMAGE_MARK.findall(message["content"])]
        first, *rest = apply(list(map(self._with_parts, messages))).split(self._token)
        if len(rest) != len(order):
            message = f"The model's chat template shows {len(rest)} images, and the messages have {len(order)}."
            raise ApiError(400, message, "messages")
        pairs = zip(texts(order), rest, strict=True)
        return MarkedText(first + "".join(self._controls.mark(image) + text for image, text in pairs))

    def _with_parts(self, message: Json) -> Json:
        texts = IMAGE_MARK.split(message["content"])[::2]
        if len(texts) == 1 or message["role"] not in self._roles_with_parts:
            return message | {"content": self._inline.join(texts)}
        parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
        return message | {"content": [part for part in parts if part.get("text") != ""]}
