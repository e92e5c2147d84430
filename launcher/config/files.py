"""Reads a YAML or JSON file into plain data."""

import json
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from topology.errors import Refused


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for a schema to convert. YAML's own guesses turn `on` into True and 010 into 8."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                raise ValueError(f"{name!r} is set twice, on lines {lines[name]} and {line}; keep one")
            lines[name] = line
        return super().construct_mapping(node, deep)


def read_mapping(path: Path) -> dict[str, Any]:
    """An empty file is an empty mapping. YAML scalars come back as text: see launcher.config.parsing."""
    try:
        content = path.expanduser().read_bytes()
        if path.suffix.lower() == ".json":
            data = json.loads(content, object_pairs_hook=_without_repeats)
        else:
            data = yaml.load(content, _TextLoader)
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Refused(
            f"{path}{line}: not valid YAML: {error.context or ''} {error.problem}.".replace(":  ", ": ")
        ) from None
    except json.JSONDecodeError as error:
        raise Refused(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except (yaml.YAMLError, UnicodeDecodeError):
        raise Refused(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise Refused(f"{path}: {error}.") from None
    if not isinstance(data, dict | None):
        raise Refused(
            f"{path} must hold `key: value` lines, not a {'list' if isinstance(data, list) else 'lone value'}."
        )
    return data or {}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r} is set twice; keep one")
        mapping[key] = value
    return mapping
