"""A deployment's /status, as far as measurements need it."""

import asyncio
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from launcher.measuring.client import Client, RequestFailed

COUNTER_LAG = 1.5  # seconds; the counters promise one


class InstanceStatus(BaseModel):
    name: str
    role: str
    state: str
    dp: int = 1
    restarts: int = 0
    block_size: int | None = None
    kv_cache_dtype: str | None = None
    prompt_tokens_computed: int = 0
    prompt_tokens_cached: int = 0
    kv_tokens_received: int = 0
    kv_bytes_sent: int = 0


class Status(BaseModel):
    instances: list[InstanceStatus]
    engine: str = "native"
    model: str | None = None
    dtype: str | None = None

    def of_role(self, role: str) -> list[InstanceStatus]:
        return [instance for instance in self.instances if instance.role == role]


@dataclass(frozen=True)
class Interval:
    """What a deployment did between two readings."""

    before: Status
    after: Status

    def growth(self, counter: str, *roles: str) -> int:
        old, new = (
            sum(int(getattr(each, counter)) for each in status.instances if not roles or each.role in roles)
            for status in (self.before, self.after)
        )
        return new - old

    @property
    def disturbed(self) -> list[str]:
        """The instances that restarted or left, and took their counts with them."""
        lives = {(instance.name, instance.restarts) for instance in self.after.instances}
        return [instance.name for instance in self.before.instances if (instance.name, instance.restarts) not in lives]


async def find_status(client: Client) -> Status | None:
    """None if the server is not one of ours."""
    try:
        return Status.model_validate(await client.get("/status"))
    except (RequestFailed, ValidationError):
        return None


async def settled_status(client: Client) -> Status:
    """With every request so far in the counters."""
    await asyncio.sleep(COUNTER_LAG)
    if status := await find_status(client):
        return status
    raise RequestFailed(f"{client.url}/status no longer answers")
