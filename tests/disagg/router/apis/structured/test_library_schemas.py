"""Schemas that pydantic and zod write: the library's own validator accepts whatever random tokens make of them."""

import datetime
import enum
import ipaddress
import json
import shutil
import subprocess
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from disagg.router.apis.structured.syntax import TOOL_SYNTAXES
from tests.deployments import ROOT
from tests.grammar_sampler import Vocabulary, syntax_named


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"


class Tree(BaseModel):
    value: int
    child: "Tree | None" = None


class Version(enum.StrEnum):
    OLD = "3.10"
    NEW = "3.11"
    NONE = "None"


DECIMAL_PATTERN = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
PYDANTIC_TYPES = {
    "optional": str | None,
    "union": int | list[bool] | Annotated[str, Field(min_length=2)],
    "tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "list of a tagged union": list[Annotated[Cat | Dog, Field(discriminator="kind")]] | None,
    "record": dict[str, float],
    "record of an enum": dict[Version, bool],
    "record of a pattern": dict[Annotated[str, Field(pattern="^[a-z]+$")], int],
    "record of uuids": dict[uuid.UUID, int],
    "tuple": tuple[str, int],
    "long tuple": tuple[int, ...],
    "set": set[int],
    "set of strings": frozenset[str],
    "set of an enum": Annotated[set[Version], Field(min_length=2)],
    "recursive": Tree,
    "any": Any,
    "enum": Version | None,
    "literal": Literal[1, "1.0", True, None],
    "float": pydantic.FiniteFloat,
    "bounded number": Annotated[float, Field(gt=0, lt=1)],
    "bounded integer": Annotated[int, Field(ge=-5, multiple_of=5)],
    "cents": Annotated[float, Field(multiple_of=0.01, ge=0, le=1000)],
    "bounded string": Annotated[str, Field(min_length=2, max_length=5)],
    "pattern": Annotated[str, Field(pattern=r"^\w+\s\D\S$")],
    # pydantic 2.12 writes this pattern by itself. Without one, nothing in the schema says that the string is a number.
    "decimal": Annotated[
        Decimal,
        pydantic.WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "string", "pattern": DECIMAL_PATTERN}]}),
    ],
    "fraction": Fraction,
    "date": datetime.date,
    "time": datetime.time,
    "datetime": pydantic.AwareDatetime,
    "duration": datetime.timedelta,
    "email": pydantic.EmailStr,
    "url": pydantic.AnyUrl,
    "http url": pydantic.HttpUrl,
    "path": Path,
    "bytes": bytes,
    "secret": pydantic.SecretStr,
    "uuid": uuid.UUID,
    "uuid4": pydantic.UUID4,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "any ip": pydantic.IPvAnyAddress,
}
# Only these may end in the final check's error, when the model repeats an item.
MAY_MISS = {"set", "set of strings"}


@pytest.fixture(scope="module")
def vocabulary(tiny, tmp_path_factory):
    return Vocabulary(tiny("llama"), tmp_path_factory.mktemp("vocabulary"), markers_are_tokens=True)


def answers(vocabulary, schema, syntaxes, count):
    """Random answers to the schema, as response_format and as a tool, each with the final check's verdict."""
    samplers = [vocabulary.for_answer(schema)]
    samplers += [vocabulary.for_call(each, parameters=schema, strict=s) for each in syntaxes for s in (True, False)]
    for index, sampler in enumerate(samplers):
        for seed in range(count):
            text = sampler.sample(index * count + seed)
            yield text, sampler.miss(text)


def check_pydantic(vocabulary, name, syntaxes, count):
    model = pydantic.create_model("Model", x=(PYDANTIC_TYPES[name], ...), n=(bool, ...))
    results = list(answers(vocabulary, model.model_json_schema(), syntaxes, count))
    for text, miss in results:
        if miss:
            assert name in MAY_MISS and "uniqueItems" in miss, text
        else:
            model.model_validate_json(text)
    print(f"{name}: {sum(bool(miss) for _, miss in results)} of {len(results)} ended in the final check's error")


@pytest.mark.parametrize("name", ["optional", "tagged union", "set of an enum", "decimal", "email", "http url"])
def test_some_of_pydantics_types(vocabulary, name):
    check_pydantic(vocabulary, name, [syntax_named("qwen3_coder")], 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", PYDANTIC_TYPES)
def test_pydantics_types_in_every_syntax(vocabulary, name):
    check_pydantic(vocabulary, name, TOOL_SYNTAXES, 3)


def is_beyond_zods_schema(name, version, value):
    """Whether zod may reject this value for a rule that its schema does not state."""
    if name == "password" or (name, version) == ("bounded string", "4.1"):  # these count UTF-16 units
        return max(value) > "\uffff"
    return (name, version) == ("record of an enum", "4.1")  # it needs every key, and its schema requires none


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="needs node and npm")
@pytest.mark.parametrize("version", ["4.1", "4"])  # they write different patterns, as for an email address
def test_zods_types_in_every_syntax(vocabulary, tmp_path, version):
    install = ["npm", "install", "--no-audit", "--no-fund", "--no-update-notifier", "--prefix", tmp_path]
    subprocess.run([*install, f"zod@{version}"], check=True, capture_output=True)
    script = shutil.copy(ROOT / "tests/zod_types.mjs", tmp_path)
    failures = {}
    with subprocess.Popen(["node", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as zod:
        for name, schemas in json.loads(zod.stdout.readline()).items():
            for schema in schemas:
                for text, miss in answers(vocabulary, schema, TOOL_SYNTAXES, 1):
                    print(json.dumps([name, text]), file=zod.stdin, flush=True)
                    error = json.loads(zod.stdout.readline()) or miss
                    if error and not is_beyond_zods_schema(name, version, json.loads(text).get("x")):
                        failures[name] = (text, error)
    assert not failures, "\n".join(map(repr, failures.items()))
