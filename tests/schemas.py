"""Twenty varied JSON schemas, and sampled answers to them. All are bounded, so that even random weights finish."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jsonschema

from tests.local_stack import events


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def array(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def matching(pattern):
    return {"type": "string", "pattern": f"^{pattern}$"}


WORD = {"type": "string", "minLength": 1, "maxLength": 8}
AGE = {"type": "integer", "minimum": 0, "maximum": 120}
FLAG = {"type": "boolean"}
SCHEMAS = [
    record(name=WORD, age=AGE),
    record(address=record(street=WORD, place=record(city=WORD, zip=matching("[0-9]{5}")))),
    record(colour={"enum": ["red", "green", "blue"]}, size={"enum": [1, 2.5, None, "XL"]}),
    record(都市={"enum": ["東京", "Łódź", "Αθήνα", "🏙️"]}, größe=AGE),
    record(имя=matching("[А-Я][а-я]{2,6}")),
    record(kana=matching("[ぁ-ん]{2,5}"), mood=matching("[😀-😏]")),
    record(plate=matching("[A-Z]{2}-[0-9]{3}"), mail=matching("[a-z]{2,5}@[a-z]{2,5}\\.(com|org)")),
    array(record(id=AGE, done=FLAG), 1, 3),
    array(array(AGE, 2, 2), 2, 2),
    {"type": "array", "prefixItems": [WORD, AGE, FLAG], "items": False, "minItems": 3},
    record(["id"], id=AGE, nickname=WORD, retired=FLAG),
    record(value={"anyOf": [WORD, AGE, {"type": "null"}]}),
    {"oneOf": [record(kind={"const": "cat"}, lives=AGE), record(kind={"const": "dog"}, good=FLAG)]},
    record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"}) | {"$defs": {"point": record(x=AGE, y=AGE)}},
    record(day={"type": "string", "format": "date"}),
    record(id={"type": "string", "format": "uuid"}, host={"type": "string", "format": "ipv4"}),
    record(celsius={"type": "integer", "exclusiveMinimum": -40, "maximum": -5}, step=AGE | {"multipleOf": 15}),
    record(**{'a "quoted" key': {"const": "line\nbreak\\"}, "note": {"type": ["string", "null"], "maxLength": 5}}),
    record(count={"allOf": [AGE, {"minimum": 100}]}),
    {"type": "string", "minLength": 3, "maxLength": 12},
]

# The language of Codex's apply_patch tool, with the features of Lark that its grammar uses
APPLY_PATCH = """start: "*** Begin Patch" LF file+ "*** End Patch" LF?
file: created | "*** Delete File: " path | updated
path: /(.+)/ LF
created: "*** Add File: " path new_line+
new_line: "+" /(.*)/ LF -> line

updated: "*** Update File: " path ("*** Move to: " path)? edits?
edits: (anchor | edit)+ ("*** End of File" LF)?
anchor: ("@@" | "@@ " /(.+)/) LF
edit: ("+" | "-" | " ") /(.*)/ LF

%import common.LF
"""
PATCH = '*** Begin Patch\n*** Update File: a.py\n@@ def f():\n-\tx = "\\n"\n+\tx = a < é\n+\n*** End Patch\n'


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def sample_answer(client, schema, seed):
    """Streams one answer, and checks it against its schema."""
    messages = [{"role": "user", "content": f"Make up example {seed} in JSON."}]
    options = dict(temperature=1, seed=seed, max_tokens=900, stream=True, **schema_format(schema))
    choices = [
        chunk["choices"][0] for chunk in events(client.post("/v1/chat/completions", messages=messages, **options))
    ]
    text = "".join(choice["delta"]["content"] for choice in choices)
    assert choices[-1]["finish_reason"] == "stop", text
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    return text


@contextmanager
def sampling_answers(client, count):
    """Yields a future for each answer, and raises the first failure at the end."""
    with ThreadPoolExecutor(32) as threads:
        answers = [threads.submit(sample_answer, client, SCHEMAS[seed % len(SCHEMAS)], seed) for seed in range(count)]
        yield answers
    for answer in answers:
        answer.result()
