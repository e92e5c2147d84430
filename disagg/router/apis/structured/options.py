"""The request fields that constrain the output: `response_format`, vLLM's `structured_outputs`, and tools."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from disagg.router import limits
from disagg.router.apis.request_body import NOT_SUPPORTED, Options
from disagg.router.apis.structured.schema.parameter_types import ParameterTypes, find_parameter_types
from disagg.router.errors import ApiError, Json

ANY_OBJECT = {"type": "object"}
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class JsonSchema(Options):
    schema_: Json = Field(ANY_OBJECT, alias="schema")  # enforced regardless of `strict`

    @model_validator(mode="before")
    @classmethod
    def _is_not_the_schema_itself(cls, options: Any) -> Any:
        """Rejects a schema given directly as `json_schema`, a common mistake that would let any object pass."""
        if isinstance(options, dict) and "schema" not in options and options.keys() - {"name", "description", "strict"}:
            raise ValueError("the schema must be in a field named schema")
        return options


class ResponseFormat(Options):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @field_validator("type", mode="before")
    @classmethod
    def _is_not_vllms(cls, kind: Any) -> Any:
        if kind == "structural_tag":
            raise ApiError(400, NOT_SUPPORTED.format(kind), "response_format")
        return kind

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("json_schema is missing")
        return self

    def as_structured_outputs(self) -> "StructuredOutputs | None":
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema:
            return StructuredOutputs(json=self.json_schema.schema_)
        return StructuredOutputs(json_object=True)


class StructuredOutputs(Options):
    model_config = ConfigDict(extra="forbid")
    json_: Json | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    @model_validator(mode="after")
    def _has_one_constraint(self) -> Self:
        constraints = (self.json_, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(each is not None for each in constraints) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


class InputGrammar(Options):
    """What the input of a custom (freeform) tool must match."""

    syntax: Literal["lark", "regex"]
    definition: str


class Function(Options):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]+$", max_length=limits.MAX_TOOL_NAME_LENGTH)
    description: str = ""
    parameters: Json = Field(NO_PARAMETERS)
    strict: bool = False
    input_grammar: InputGrammar | None = None  # for a custom tool, whose only parameter is the string `input`

    def for_template(self) -> Json:
        """The tool for the chat template: always these three fields, and no `strict`, which models never saw."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def parameter_types(self) -> ParameterTypes:
        return find_parameter_types(self.parameters)


class Tool(Options):
    type: Literal["function"] = "function"
    function: Function
    in_messages: bool = False  # defined inside a message, so it is left out of the prompt's tool list


def _distinct_names(tools: list[Tool]) -> list[Tool]:
    names = set()
    for tool in tools:
        if tool.function.name in names:
            raise ValueError(f"two tools are named {tool.function.name}")
        names.add(tool.function.name)
    return tools


Tools = Annotated[list[Tool], Field(max_length=limits.MAX_TOOLS, fail_fast=True), AfterValidator(_distinct_names)]


class ToolChoice(Options):
    mode: Literal["none", "auto", "required"] = "auto"
    names: list[str] | None = Field(default=None, fail_fast=True)  # the only tools that may be called
    single_call: bool = False


def _read_tool_choice(choice: Any) -> Any:
    match choice:
        case str():
            return {"mode": choice}
        case {"type": "function", "function": {"name": str(name)}}:
            return {"mode": "required", "names": [name], "single_call": True}
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}:
            if len(tools) <= limits.MAX_TOOLS:
                return {"mode": mode, "names": [Tool.model_validate(tool).function.name for tool in tools]}
    raise ValueError("it must be none, auto, required, a function, or allowed_tools")


AnyToolChoice = Annotated[ToolChoice, BeforeValidator(_read_tool_choice)]
