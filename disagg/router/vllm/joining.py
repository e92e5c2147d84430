"""Joins the replies to a request's jobs into the one that a single server would have sent."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec

from disagg.router.streams import merge
from disagg.router.vllm.job import Job
from disagg.router.vllm.server import Json


async def join(
    label: str, jobs: list[Job], replies: list[AsyncGenerator[bytes, None]], streamed: bool
) -> AsyncGenerator[bytes, None]:
    head: Json = {}
    last: Json = {}
    usage: Json = {}
    choices: list[Json] = []
    async with aclosing(merge([_numbered(index, reply) for index, reply in enumerate(replies)])) as parts:
        async for index, part in parts:
            head = head or {"id": f"{part['id'].partition('-')[0]}-{label}", "created": part["created"]}
            own = [choice | {"index": index} for choice in part["choices"]]
            if streamed and own:
                yield msgspec.json.encode(part | head | {"choices": own})
            else:
                choices += own
                usage = _add(usage, _share(part["usage"], jobs[index]))
                last = part
    if last:
        last.pop("metrics", None)  # they describe one choice
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        choices.sort(key=lambda choice: choice["index"])
        yield msgspec.json.encode(last | head | {"choices": choices, "usage": usage})


async def _numbered(index: int, reply: AsyncGenerator[bytes, None]) -> AsyncGenerator[tuple[int, Json], None]:
    async with aclosing(reply):
        async for payload in reply:
            yield index, msgspec.json.decode(payload)


def _share(usage: Json, job: Job) -> Json:
    """A prompt counts once, however many choices it has."""
    return {name: value for name, value in usage.items() if not (job.repeats_a_prompt and name.startswith("prompt"))}


def _add(one: Any, other: Any) -> Any:
    if one is None or other is None:
        return other if one is None else one
    if isinstance(one, dict):
        return {name: _add(one.get(name), other.get(name)) for name in one | other}
    return one + other
