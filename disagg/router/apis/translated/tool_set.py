"""The tools of a translated request, which can change as its conversation goes on.

A chat template lists the tools at the start of the prompt, so adding one there would change the whole prefix. A
tool that arrives later, as from an agent's tool search, is defined in the text of the message that brings it.
"""

from disagg.router.apis.structured.syntax import write_json
from disagg.router.errors import ApiError, Json

SHOWN_FIELDS = ("name", "description", "parameters")


class ToolSet:
    """Holds functions in chat completion format. Methods that change the set return text to put in the message."""

    def __init__(self) -> None:
        self._listed: list[Json] = []  # at the start of the prompt
        self._listed_names: set[str] = set()
        self._known: dict[str, Json] = {}  # every function by its name, with those that are deferred
        self._defined: dict[str, Json] = {}  # those whose definitions the prompt has, anywhere
        self._added: dict[str, Json] = {}  # those that messages have made callable

    def declare(self, function: Json, is_deferred: bool = False) -> None:
        """A deferred function stays out of the prompt, and cannot be called, until a message adds it."""
        name = function["name"]
        self._known[name] = function
        if not is_deferred:
            self._listed.append(function)
            self._listed_names.add(name)
            self._defined[name] = function

    def add(self, function: Json) -> str:
        name = function["name"]
        self._known[name] = function
        if name not in self._listed_names:
            self._added[name] = function
        if self._defined.get(name) is function:  # never repeat a definition, or a small body could make a huge prompt
            return f"You can call the function {name}."
        self._defined[name] = function
        definition = {field: function[field] for field in SHOWN_FIELDS if field in function}
        return f"You can now call this function:\n{write_json(definition)}"

    def add_by_name(self, name: str) -> str:
        if name not in self._known:
            raise ApiError(400, f"A message refers to the tool {name}. Add that to tools.", "messages")
        return self.add(self._known[name])

    def remove(self, name: str) -> str:
        self._added.pop(name, None)
        return f"You can no longer call the function {name}."

    def to_chat(self) -> list[Json]:
        listed = [{"type": "function", "function": function} for function in self._listed]
        return listed + [{"type": "function", "function": each, "in_messages": True} for each in self._added.values()]
