"""Turns YAML files, JSON files and flags into typed options, with an error message that names each mistake."""

import json
import re
import shlex
from collections.abc import Callable, Hashable, Mapping
from difflib import get_close_matches
from fractions import Fraction
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    model_validator,
)

from topology.errors import Refused
from topology.inventory import GpuId, format_gpu_ids, parse_gpu_ids

KeyPath = tuple[int | str, ...]  # such as ("prefill", "tp")
Overrides = Mapping[str, Any]  # the flags that were given, shaped like the file: {"prefill": {"tp": 2}}

SIZE_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
JSON_OPTIONS = ("hfoverrides", "ropescaling")  # free-form JSON, so the YAML loader must keep numbers and booleans
JSON_TAG = "!json"
OTLP_GRPC_PORT = 4317


class Schema(BaseModel):
    """Keys match in any letter case, with dashes or underscores. A key with no value counts as absent."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True, defer_build=True)

    @classmethod
    def from_data(cls, data: Mapping[str, Any], source: object) -> Self:
        """Raises Refused with a line for each mistake, which names `source` (usually the file) and the key."""

        def name_key(path: KeyPath) -> str:
            return f"{source}: {'.'.join(map(str, path))}" if path else str(source)

        return cls.validate_or_refuse(data, name_key)

    @classmethod
    def from_flags(cls, flags: Overrides) -> Self:
        """Raises Refused with a line for each mistake, which names the flag."""
        return cls.validate_or_refuse(flags, flag_name)

    @classmethod
    def key_suggestions(cls) -> dict[str, str]:
        """The keys that an unknown key may resemble, each with the words that follow "did you mean"."""
        return {name: repr(name) for name in cls.model_fields}

    @classmethod
    def translate_keys(cls, data: Mapping[str, Any]) -> Mapping[str, Any]:
        """A hook for a schema that also accepts another program's keys."""
        return data

    @classmethod
    def explain_unknown_key(cls, key: object) -> str:
        suggestions = {normalize_key(name): text for name, text in cls.key_suggestions().items()}
        if nearest := get_close_matches(normalize_key(key), suggestions, n=1):
            return f"did you mean {suggestions[nearest[0]]}?"
        return f"the keys are {', '.join(cls.model_fields)}"

    @classmethod
    def validate_or_refuse(cls, data: Mapping[str, Any], name_key: Callable[[KeyPath], str]) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            lines = [f"{name_key(mistake['loc'])}: {_describe_mistake(mistake)}" for mistake in error.errors()]
            raise Refused("\n".join(lines)) from None

    @model_validator(mode="before")
    @classmethod
    def _match_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        fields = {normalize_key(name): name for name in cls.model_fields}
        matched: dict[str, Any] = {}
        for key, value in cls.translate_keys(data).items():
            name = fields.get(normalize_key(key))
            if name is None:
                raise ValueError(f"unknown key {key!r}; {cls.explain_unknown_key(key)}")
            if name in matched:
                raise ValueError(f"{name!r} is set twice, the second time as {key!r}; keep one")
            matched[name] = value
        return {name: value for name, value in matched.items() if value is not None}


def option(default: Any, metavar: str, description: str, also: str = "", **field: Any) -> Any:
    """Declares a Schema field that is also a flag, with its --help text. `also` is an alias for the flag."""
    return Field(default, title=metavar, description=description, json_schema_extra={"also": also}, **field)


def flag_name(path: KeyPath) -> str:
    words = [part for part in path if isinstance(part, str)]  # the others are positions in a list
    if not words:
        return "options"
    flag = "--" + "-".join(words).replace("_", "-")
    return flag.replace("vllm-args", "vllm-arg")  # the flag takes one argument, and is repeated


def normalize_key(key: object) -> str:
    return re.sub(r"[-_\s]", "", str(key)).lower()


def _describe_mistake(error: Mapping[str, Any]) -> str:
    """Rewords a pydantic error so that it can follow the key's name."""
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "missing":
        return "is required"
    if error["type"] == "model_type":
        expected = "should hold `key: value` lines"
    else:
        expected = re.sub(r"^(Input|String) |, unable to .*", "", error["msg"])
    if isinstance(error["input"], str | int | float):  # a whole section is not echoed, as it may hold a secret
        return f"{expected}, not {error['input']!r}"
    return expected


def read_mapping(path: Path) -> dict[str, Any]:
    """Reads a YAML or JSON file. YAML scalars stay text, for a Schema to convert."""
    try:
        content = path.expanduser().read_bytes()
        if path.suffix.lower() == ".json":
            data = json.loads(content, object_pairs_hook=_dict_without_duplicates)
        else:
            data = yaml.load(content, _TextLoader)
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = f"{error.context} {error.problem}" if error.context else error.problem
        raise Refused(f"{path}{line}: not valid YAML: {problem}.{_invisible_cause(error)}") from None
    except json.JSONDecodeError as error:
        raise Refused(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except (yaml.YAMLError, UnicodeDecodeError):
        raise Refused(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise Refused(f"{path}: {error}.") from None
    # An empty file usually comes from a failed script. Using the defaults would silently drop its API key and layout.
    if data is None or (isinstance(data, dict) and all(value is None for value in data.values())):
        raise Refused(f"{path} is empty: it sets nothing. Fill it in, or leave it out of the command.")
    if not isinstance(data, dict):
        found = "list" if isinstance(data, list) else "lone value"
        raise Refused(f"{path} must hold `key: value` lines, not a {found}.")
    return data


def _invisible_cause(error: yaml.MarkedYAMLError) -> str:
    """Finds a tab or a no-break space, which looks like a space but is not one to YAML."""
    text = error.problem_mark.buffer if error.problem_mark else None
    for number, line in enumerate((text or "").splitlines(), 1):
        if found := re.match(r"[^#]*?([\t\N{NO-BREAK SPACE}])", line):
            name = "tab" if found[1] == "\t" else "no-break space"
            return f" Line {number} has a {name}; use plain spaces."
    return ""


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, since YAML's own guesses turn `on` into True and 010 into 8. Refuses repeated keys."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first_letter: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first_letter, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        line_of: dict[str, int] = {}
        for key, value in node.value:
            name = str(key.value)
            line = key.start_mark.line + 1
            if name in line_of:
                raise ValueError(f"{name!r} is set twice, on lines {line_of[name]} and {line}; keep one")
            line_of[name] = line
            if normalize_key(name) in JSON_OPTIONS and isinstance(value, yaml.MappingNode):
                _tag_as_json(value)
        return super().construct_mapping(node, deep)

    def construct_json_scalar(self, node: yaml.ScalarNode) -> Any:
        """A number or a boolean if it is written like one, and otherwise text."""
        try:
            return json.loads(node.value.lower(), parse_constant=str)
        except ValueError:
            return node.value


_TextLoader.add_constructor(JSON_TAG, _TextLoader.construct_json_scalar)


def _tag_as_json(node: yaml.Node) -> None:
    if isinstance(node, yaml.CollectionNode):
        for item in node.value:
            _tag_as_json(item[1] if isinstance(item, tuple) else item)
    elif isinstance(node, yaml.ScalarNode) and not node.style and node.tag.endswith(":str"):  # it has no quotes
        node.tag = JSON_TAG


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r} is set twice; keep one")
        mapping[key] = value
    return mapping


def parse_size(value: Any) -> int:
    """Every unit is a power of 1024, since an "80 GB" GPU has 80 GiB. pydantic's ByteSize would read GB as 10**9."""
    match = re.fullmatch(r"(?P<number>[0-9]+(\.[0-9]+)?) *((?P<unit>[kmgt])i?)?b?", str(value).strip().lower())
    if not match or ("." in match["number"] and not match["unit"]):
        raise ValueError(f"{value!r} is not a size; write it like 10GiB, 512M or a whole number of bytes")
    return int(Fraction(match["number"]) * SIZE_UNITS[match["unit"] or ""])


def write_size(size: int) -> int | str:
    """The inverse of parse_size, in the largest unit that is exact."""
    for unit, factor in reversed(SIZE_UNITS.items()):
        if unit and size and size % factor == 0:
            return f"{size // factor}{unit.upper()}iB"
    return size


def _to_gpu_ids(value: Any) -> tuple[GpuId, ...]:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    try:
        return parse_gpu_ids(text)
    except Refused as error:
        raise ValueError(str(error)) from None  # so that pydantic adds the key's name


def _to_json_object(value: Any) -> Any:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    try:
        parsed = json.loads(text, object_pairs_hook=_dict_without_duplicates)
        json.dumps(parsed, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"""not valid JSON ({error}); write it like '{{"key": 1}}'""") from None
    if not isinstance(parsed, dict):
        raise ValueError("""should be a JSON object, like '{"key": 1}'""")
    return parsed


def _to_words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _check_words(words: list[str]) -> list[str]:
    for word in words:
        if joined := re.match(r"(--?[A-Za-z][\w.-]*)\s", word):
            # What follows the flag is not echoed, as it may be a secret.
            raise ValueError(
                f"{joined[1]} and what follows it are one word, which vLLM would not understand. "
                f"Give each word separately, or write {joined[1]}=VALUE"
            )
    return words


def _check_otlp_endpoint(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == OTLP_GRPC_PORT:
        raise ValueError(
            "should be a collector's OTLP/HTTP address, such as http://localhost:4318, and not its gRPC one"
        )
    if parts.password:  # `status` and the logs show the address
        raise ValueError("must have no password. Put credentials in OTEL_EXPORTER_OTLP_HEADERS")
    return url


def _to_host_names(value: Any) -> list[str]:
    """In the form that a URL's host is compared in: lowercase ASCII, with no brackets and no final dot."""
    hosts = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        text = str(entry or "").strip().lower()
        try:
            hosts.append(str(ip_address(text.removeprefix("[").removesuffix("]"))))
        except ValueError:
            if not re.fullmatch(r"([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?", text):
                raise ValueError(
                    f"{entry!r} is not a host name. Write one such as images.example.com, in ASCII, with no scheme, "
                    "port, path or wildcard"
                ) from None
            hosts.append(text.removesuffix("."))
    return list(dict.fromkeys(hosts))


def _check_quotes(command: str) -> str:
    shlex.split(command)  # raises on an open quote
    return command


def _without_empty_values(env: Any) -> Any:
    return {name: value for name, value in env.items() if value is not None} if isinstance(env, Mapping) else env


def _check_env(env: dict[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} cannot be an environment variable; write NAME: value")
    return env


# The types of the options' values.
Lowercase = BeforeValidator(lambda value: str(value).strip().lower())
Uppercase = BeforeValidator(lambda value: str(value).strip().upper())
NonEmptyStr = Annotated[str, Field(min_length=1)]
Size = Annotated[int, Field(ge=1), BeforeValidator(parse_size), PlainSerializer(write_size)]
SizeOrZero = Annotated[int, Field(ge=0), BeforeValidator(parse_size), PlainSerializer(write_size)]
GpuIds = Annotated[tuple[GpuId, ...], BeforeValidator(_to_gpu_ids), PlainSerializer(format_gpu_ids)]
OtlpEndpoint = Annotated[str, AfterValidator(_check_otlp_endpoint)]
HostNames = Annotated[list[str], BeforeValidator(_to_host_names)]
ShellCommand = Annotated[NonEmptyStr, AfterValidator(_check_quotes)]
ShellWords = Annotated[list[str], BeforeValidator(_to_words), AfterValidator(_check_words)]
EnvVars = Annotated[dict[str, str], BeforeValidator(_without_empty_values), AfterValidator(_check_env)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_to_json_object)]
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
PositiveNumber = Annotated[float, Field(gt=0, allow_inf_nan=False)]
