"""Makes a command's flags from the fields of a Schema, so that each option is declared only once."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from launcher.config.access import keys_from_environment
from launcher.config.deployment import SECTIONS, DeploymentConfig, EngineOptions, RoleConfig
from launcher.config.parsing import Schema, flag_name, option
from topology.errors import Refused

# command_line.py has turned a MODEL into --model before Typer parses this argument.
ConfigFile = Annotated[
    Path | None,
    typer.Argument(metavar="MODEL|CONFIG", help="A hub name or a folder; or a YAML file, which flags override."),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]

CommandFunction = Callable[..., None]
Fields = dict[tuple[str, ...], FieldInfo]  # by their key in a config file, such as ("prefill", "tp")

# The keys of each section that also have a flag, such as --prefill-tp.
SHARED_ROLE_FLAGS = ("gpus", "block_size", "kv_cache_memory", "kv_layout", "min_instances", "max_instances")
ROLE_FLAGS = {
    "prefill": ("instances", "tp", "dp", "pp", *SHARED_ROLE_FLAGS),
    "decode": ("instances", "tp", "dp", *SHARED_ROLE_FLAGS),
}


def deployment_options(command: CommandFunction) -> CommandFunction:
    """Adds the deployment's flags to a command. Its `overrides` parameter receives those that the user gave."""
    fields: Fields = {}
    for name, field in DeploymentConfig.model_fields.items():
        if name in SECTIONS:
            fields |= {(name, key): RoleConfig.model_fields[key] for key in ROLE_FLAGS[name]}
        elif name not in EngineOptions.model_fields:
            fields[(name,)] = field
    # The engine options come last, so that --help starts with --model. Only a file can set `env`.
    fields |= {(name,): field for name, field in EngineOptions.model_fields.items() if name != "env"}
    fields[("api_key_env",)] = option(None, "NAME", "Read the API keys from this environment variable, one per line.")

    @functools.wraps(command)
    def with_keys_from_variable(overrides: dict[str, Any], **arguments: Any) -> None:
        if (variable := overrides.pop("api_key_env", None)) is not None:
            if "api_key" in overrides:
                raise Refused("--api-key and --api-key-env both give the keys; give one.")
            if variable not in os.environ:  # not quoted, in case it is the key itself
                raise Refused("--api-key-env takes the name of a variable that is set, such as DISAGG_API_KEY.")
            overrides["api_key"] = keys_from_environment(variable)
        command(overrides=overrides, **arguments)

    return _add_flags("overrides", fields, with_keys_from_variable)


def schema_options(target: str, schema: type[Schema]) -> Callable[[CommandFunction], CommandFunction]:
    """Adds the flags of a command's own schema. The parameter named `target` receives those that the user gave."""
    fields: Fields = {(name,): field for name, field in schema.model_fields.items()}
    return functools.partial(_add_flags, target, fields)


def _add_flags(target: str, fields: Fields, command: CommandFunction) -> CommandFunction:
    """Typer reads flags from a function's signature. So this wraps the command in one with a parameter for each."""
    declared = inspect.signature(command, eval_str=True).parameters.values()
    own = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in declared if parameter.name != target]
    flags = {path: _flag_parameter(path, field) for path, field in fields.items()}

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        given: dict[str, Any] = {}
        for path, parameter in flags.items():
            value = arguments.pop(parameter.name)
            if value not in (None, []):
                section = given.setdefault(path[0], {}) if len(path) > 1 else given
                section[path[-1]] = value
        command(**{target: given}, **arguments)

    parameters = [*own, *flags.values()]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _flag_parameter(path: tuple[str, ...], field: FieldInfo) -> inspect.Parameter:
    """Values stay text, so that only the schema converts and checks them. A flag that is not given is None."""
    flag = flag_name(path)
    help_text = field.description
    value_type: Any = str
    if field.annotation is bool:
        value_type = bool
        flag = f"{flag}/--no-{flag.removeprefix('--')}"
        if field.default:
            help_text = f"{help_text} [default: on]"
    elif field.default == []:
        value_type = list[str]
    elif field.default is not None:
        help_text = f"{help_text} [default: {field.default}]"
    extra = field.json_schema_extra
    also = [str(extra["also"])] if isinstance(extra, dict) and extra["also"] else []
    option = typer.Option(flag, *also, metavar=field.title or None, help=help_text, show_default=False)
    name = "_".join(("flag", *path))  # the prefix avoids a clash with the command's own parameters
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
