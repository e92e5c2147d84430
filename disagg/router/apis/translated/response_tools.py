"""The tools of /v1/responses. The model sees each as a function, as chat templates support nothing else.

- A namespace is a group of tools, such as one MCP server's. It becomes a part of each tool's name.
- A custom tool takes free text, under a grammar if it has one. It becomes a function with one string parameter.
- A tool search that the client runs becomes a function, whose result defines the tools that it found.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from disagg.router import limits
from disagg.router.apis.request_body import Options
from disagg.router.apis.translated.tool_set import ToolSet
from disagg.router.apis.translated.translation import without_nulls
from disagg.router.errors import ApiError, Json

DEFAULT_NAMESPACE = "functions"
TOOL_SEARCH = "tool_search"
INPUT = "input"  # a custom tool's parameter
SERVED_TYPES = ("function", "custom", "namespace", TOOL_SEARCH)
WEB_SEARCH = "web_search"
CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]


def chat_name(namespace: str, name: str) -> str:
    return name if namespace in ("", DEFAULT_NAMESPACE) else f"{namespace}__{name}"


class CallForm(NamedTuple):
    """How a call of a tool is written in a response."""

    type: CallType
    fields: Json  # the fields that identify the tool


class FunctionTool(Options):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool = False

    def to_chat(self) -> Json:
        return without_nulls({name: getattr(self, name) for name in ("name", "description", "parameters", "strict")})


class TextFormat(Options):
    type: Literal["text"]


class GrammarFormat(Options):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Options):
    type: Literal["custom"]
    name: str
    description: str = ""
    format: Annotated[TextFormat | GrammarFormat, Field(discriminator="type")] = TextFormat(type="text")
    defer_loading: bool = False

    def to_chat(self) -> Json:
        about = "The tool's whole input, as free text."
        enforced: Json = {}
        if isinstance(self.format, GrammarFormat):
            grammar = {"syntax": self.format.syntax, "definition": self.format.definition}
            about += " It must match this {syntax} grammar:\n{definition}".format_map(grammar)
            enforced = {"strict": True, "input_grammar": grammar}
        properties = {INPUT: {"type": "string", "description": about}}
        parameters = {"type": "object", "properties": properties, "required": [INPUT], "additionalProperties": False}
        return {"name": self.name, "description": self.description, "parameters": parameters, **enforced}


class NamespaceTool(Options):
    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=limits.MAX_TOOL_NAME_LENGTH)
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(min_length=1, fail_fast=True)


class ToolSearchTool(Options):
    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: Json | None = None


def _check_tools(tools: Any) -> Any:
    """Counts the tools before any is validated, and names one that cannot be served.

    Codex offers the hosted web search in every request. If there are other tools too, it is silently dropped.
    """
    if not isinstance(tools, list):
        return tools
    served: list[Any] = []
    num_tools = 0
    for index, tool in enumerate(tools):
        match tool:
            case {"type": str(kind)} if kind == WEB_SEARCH and (served or index + 1 < len(tools)):
                continue
            case {"type": str(kind)} if kind not in SERVED_TYPES:
                message = (
                    f"tools.{index}.type is {kind}, but this server runs no tools. Turn that one off in the client"
                )
                raise ApiError(400, f"{message}, or offer it as a function.", "tools")
            case {"type": "namespace", "tools": list(members)} if members:
                num_tools += len(members)
            case _:
                num_tools += 1
        if num_tools > limits.MAX_DECLARED_TOOLS:
            raise ValueError(f"the limit is {limits.MAX_DECLARED_TOOLS} tools")
        served.append(tool)
    return served


ResponseTool = Annotated[FunctionTool | CustomTool | NamespaceTool | ToolSearchTool, Field(discriminator="type")]
ResponseTools = Annotated[list[ResponseTool], Field(fail_fast=True), BeforeValidator(_check_tools)]


class ResponseToolSet:
    def __init__(self) -> None:
        self.functions = ToolSet()
        self.call_forms: dict[str, CallForm] = {}  # by the name that the model sees

    def declare(self, tools: ResponseTools) -> None:
        """Only the client's own search can load a deferred tool. Without one, the model is shown them all."""
        can_search = any(isinstance(tool, ToolSearchTool) and tool.execution == "client" for tool in tools)
        for function, is_deferred in self._functions(tools):
            self.functions.declare(function, is_deferred and can_search)

    def add(self, tools: ResponseTools) -> str:
        """Makes the tools callable. Returns their definitions, as text for the message that adds them."""
        return "\n".join(self.functions.add(function) for function, _ in self._functions(tools))

    def _functions(self, tools: ResponseTools) -> Iterator[tuple[Json, bool]]:
        """Each tool as a function, and whether it is deferred."""
        for tool in tools:
            if isinstance(tool, ToolSearchTool):
                if tool.execution == "client":
                    self._register(TOOL_SEARCH, CallForm("tool_search_call", {"execution": "client"}))
                    function = {"name": TOOL_SEARCH, "description": tool.description, "parameters": tool.parameters}
                    yield without_nulls(function), False
                continue
            namespace, members = (tool.name, tool.tools) if isinstance(tool, NamespaceTool) else ("", [tool])
            for member in members:
                name = chat_name(namespace, member.name)
                call_type: CallType = "custom_tool_call" if isinstance(member, CustomTool) else "function_call"
                self._register(
                    name, CallForm(call_type, without_nulls({"namespace": namespace or None, "name": member.name}))
                )
                function = member.to_chat() | {"name": name}
                if namespace and member is members[0]:  # its description may be long, so only this function has it
                    function["description"] = f"{tool.description}\n\n{member.description or ''}".strip()
                yield function, member.defer_loading

    def _register(self, name: str, form: CallForm) -> None:
        if self.call_forms.setdefault(name, form) != form:
            raise ApiError(400, f"The model would see two functions as {name}. Rename one.", "tools")


def chat_tool_choice(choice: str | Json | None, has_tools: bool) -> Any:
    def named(tool: Any) -> Json:
        match tool:
            case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
                return {"type": "function", "function": {"name": chat_name(namespace, name)}}
            case {"type": "function" | "custom", "name": name}:
                return {"type": "function", "function": {"name": name}}
        raise ApiError(400, "tool_choice can name only functions and custom tools.", "tool_choice")

    match choice:
        case "auto" | "none" if not has_tools:
            return None
        case {"type": "allowed_tools", "mode": mode, "tools": list(allowed)}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(named, allowed))}}
        case dict():
            return named(choice)
    return choice
