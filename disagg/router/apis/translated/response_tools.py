"""The tools of /v1/responses, as a chat completion's.

A namespace is a group of functions, such as one MCP server's. Chat templates know none, so the model sees it as a part
of each function's name.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from disagg.router import limits
from disagg.router.apis.request_body import Options
from disagg.router.apis.translated.translation import without_nulls
from disagg.router.errors import ApiError, Json


def chat_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class FunctionTool(Options):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def to_chat(self) -> Json:
        return without_nulls({name: value for name, value in self if name != "type"})


class NamespaceTool(Options):
    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=limits.MAX_TOOL_NAME_LENGTH)
    description: str = ""
    tools: list[FunctionTool] = Field(min_length=1, fail_fast=True)

    def to_chat(self) -> list[Json]:
        """Its description may be long, so only the first function has it."""
        functions = [tool.to_chat() | {"name": chat_name(self.name, tool.name)} for tool in self.tools]
        functions[0]["description"] = f"{self.description}\n\n{self.tools[0].description or ''}".strip()
        return functions


def _check_tools(tools: Any) -> Any:
    """Counts the functions before any is validated, and names a tool that cannot be served."""
    num_functions = 0
    for index, tool in enumerate(tools if isinstance(tools, list) else ()):
        match tool:
            case {"type": "namespace", "tools": list(functions)} if functions:
                num_functions += len(functions)
            case {"type": str(kind)} if kind not in ("function", "namespace"):
                message = f"tools.{index}.type is {kind}, but only functions and their namespaces are served."
                raise ApiError(400, f"{message} Turn that tool off in the client.", "tools")
            case _:
                num_functions += 1
        if num_functions > limits.MAX_TOOLS:
            raise ValueError(f"the limit is {limits.MAX_TOOLS} functions")
    return tools


ResponseTool = Annotated[FunctionTool | NamespaceTool, Field(discriminator="type")]
ResponseTools = Annotated[list[ResponseTool], Field(fail_fast=True), BeforeValidator(_check_tools)]


def chat_tools(tools: ResponseTools) -> list[Json]:
    functions: list[Json] = []
    for tool in tools:
        functions += tool.to_chat() if isinstance(tool, NamespaceTool) else [tool.to_chat()]
    return [{"type": "function", "function": function} for function in functions]


def chat_tool_choice(choice: str | Json | None, tools: ResponseTools) -> Any:
    def named(tool: Any) -> Json:
        match tool:
            case {"type": "function", "name": str(name), "namespace": str(namespace)}:
                return {"type": "function", "function": {"name": chat_name(namespace, name)}}
            case {"type": "function", "name": name}:
                return {"type": "function", "function": {"name": name}}
        raise ApiError(400, "tool_choice can name only functions.", "tool_choice")

    match choice:
        case "auto" | "none" if not tools:
            return None
        case {"type": "allowed_tools", "mode": mode, "tools": list(allowed)}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(named, allowed))}}
        case dict():
            return named(choice)
    return choice


def namespaced_functions(tools: ResponseTools) -> dict[str, Json]:
    """The `namespace` and `name` of each function that is in one, by the name that the model sees."""
    plain_names = {tool.name for tool in tools if isinstance(tool, FunctionTool)}
    functions: dict[str, Json] = {}
    for namespace in (tool for tool in tools if isinstance(tool, NamespaceTool)):
        for function in namespace.tools:
            name = chat_name(namespace.name, function.name)
            if name in plain_names or name in functions:
                raise ApiError(400, f"The model would see two functions as {name}. Rename one.", "tools")
            functions[name] = {"namespace": namespace.name, "name": function.name}
    return functions
