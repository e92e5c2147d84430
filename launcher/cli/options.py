"""The deployment's flags, derived from the config's schema."""

import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from launcher.config.loading import flag_name
from launcher.config.parsing import Schema
from launcher.config.schema import SECTIONS, DeploymentConfig, EngineOptions, RoleConfig

ConfigFile = Annotated[Path | None, typer.Argument(metavar="CONFIG", help="A YAML file; flags override it.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON alone on stdout.")]

ROLE_FLAGS = {
    "prefill": ("instances", "tp", "pp", "gpus", "block_size", "kv_cache_memory", "kv_layout"),
    "decode": ("instances", "tp", "dp", "gpus", "block_size", "kv_cache_memory", "kv_layout"),
}


def deployment_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags to a command, whose `overrides` parameter receives those that the user gave."""
    return _with_flags("overrides", dict(_fields()), command)


def schema_options(target: str, schema: type[Schema]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The same for a command's own schema, whose given flags go to the parameter `target`."""
    return functools.partial(_with_flags, target, {(name,): field for name, field in schema.model_fields.items()})


def _with_flags(
    target: str, fields: dict[tuple[str, ...], FieldInfo], command: Callable[..., None]
) -> Callable[..., None]:
    declared = inspect.signature(command, eval_str=True).parameters.values()
    own = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in declared if parameter.name != target]
    flags = {location: _parameter(location, field) for location, field in fields.items()}

    @functools.wraps(command)
    def with_overrides(**arguments: Any) -> None:
        overrides: dict[str, Any] = {}
        for (*section, name), parameter in flags.items():
            if (value := arguments.pop(parameter.name)) not in (None, []):
                (overrides.setdefault(section[0], {}) if section else overrides)[name] = value
        command(**{target: overrides}, **arguments)

    parameters = [*own, *flags.values()]
    with_overrides.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_overrides.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_overrides


def _fields() -> Iterator[tuple[tuple[str, ...], FieldInfo]]:
    fields = DeploymentConfig.model_fields
    for name in sorted(fields, key=lambda name: name in EngineOptions.model_fields):  # --model comes first
        if name in SECTIONS:
            yield from (((name, key), RoleConfig.model_fields[key]) for key in ROLE_FLAGS[name])
        elif name != "env":
            yield (name,), fields[name]


def _parameter(location: tuple[str, ...], field: FieldInfo) -> inspect.Parameter:
    """Values stay text, so that the schema alone converts and judges them."""
    flag, text = flag_name(location), field.description
    kind: Any = list[str] if field.default == [] else str
    if field.annotation is bool:
        flag, kind = f"{flag}/--no-{flag[2:]}", bool
        text = f"{text} [default: on]" if field.default else text
    elif field.default not in (None, []):
        text = f"{text} [default: {field.default}]"
    option = typer.Option(flag, metavar=field.title or None, help=text, show_default=False)
    name = "_".join(("flag", *location))  # so that it cannot clash with the command's own
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )
