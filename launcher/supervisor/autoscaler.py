"""The autoscaler's loop: it samples the router's load, and asks for the sizes that the policy proposes."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any, NoReturn

from launcher.config.deployment import SECTIONS
from launcher.errors import Failed
from launcher.ray.actors import GapTotals
from launcher.supervisor.autoscaling import AutoscaleLimits, AutoscalePolicy, LoadSample, Proposal
from launcher.supervisor.changes import ChangeQueue
from launcher.supervisor.supervisor import Supervisor
from launcher.text import first_sentence

SAMPLE_SECONDS = 0.5
REFUSED_PAUSE_SECONDS = 15  # before a size that did not fit is tried again, as planning holds every free GPU
FAILED_PAUSE_SECONDS = 300  # the same, for a size whose new instance could not start
log = logging.getLogger(__name__)


class Autoscaler:
    """It runs in every deployment, as `disagg apply` can turn it on."""

    def __init__(self, supervisor: Supervisor, queue: ChangeQueue) -> None:
        self._supervisor = supervisor
        self._queue = queue
        self._policy: AutoscalePolicy | None = None
        self._last_totals: tuple[float, GapTotals] | None = None
        self._paused_until: dict[tuple[int, ...], float] = {}  # by counts
        self._obstacle: str | None = None

    def status(self) -> dict[str, Any] | None:
        """None while it is off. Its decisions are among the deployment's changes."""
        target = self._queue.target
        if not target.config.autoscale:
            return None
        bounds = AutoscaleLimits.of(target.resolved).bounds
        roles = {str(section): {"min": least, "max": most} for section, (least, most) in bounds.items()}
        return roles | {"obstacle": self._obstacle}

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            if self._queue.target.config.autoscale:
                with suppress(Failed):  # the router has died, and is being restarted
                    await self._step()

    async def _step(self) -> None:
        sample = await self._sample()
        limits = AutoscaleLimits.of(self._queue.target.resolved)
        if self._policy is None or self._policy.limits != limits:
            self._policy = AutoscalePolicy(limits)
        if sample is None:
            self._policy.forget_samples()
            return

        self._policy.observe(sample)
        proposals = self._policy.proposals(self._queue.target.counts)
        if not proposals:
            self._obstacle = None
        for proposal in proposals:
            if self._queue.busy or await self._try(proposal):
                self._policy.forget_samples()
                return

    async def _sample(self) -> LoadSample | None:
        """None while instances come and go, as their load then says little."""
        routers = self._supervisor.routers
        totals = await routers.gap_totals()
        now = time.monotonic()
        earlier = self._last_totals
        self._last_totals = (now, totals)

        rows = [row for row in routers.report.get("instances", ()) if row["state"] != "failed"]
        is_steady = self._supervisor.launched and routers.in_sync and all(row["state"] == "ready" for row in rows)
        if earlier is None or self._queue.busy or not is_steady or {row["role"] for row in rows} != set(SECTIONS):
            return None
        then, before = earlier
        num_gaps = totals.num_gaps - before.num_gaps
        gap_ms = 1000 * (totals.seconds - before.seconds) / num_gaps if num_gaps else 0
        return LoadSample.of(now, rows, num_gaps / (now - then), gap_ms)

    async def _try(self, proposal: Proposal) -> bool:
        """Returns False if the instances were left alone, so that the next proposal can be tried."""
        key = tuple(proposal.counts[section] for section in SECTIONS)
        if time.monotonic() < self._paused_until.get(key, 0):
            return False
        change = self._queue.scale(proposal.counts, "autoscale", proposal.reason)
        await change.ended.wait()
        if change.state == "done":
            self._obstacle = None
            return True

        pause = REFUSED_PAUSE_SECONDS if change.state == "refused" else FAILED_PAUSE_SECONDS
        self._paused_until[key] = time.monotonic() + pause
        was_known = self._obstacle is not None
        cause = first_sentence(str(change.error))  # what follows is advice for a command's user
        self._obstacle = f"it wants {key[0]} prefill and {key[1]} decode instances, as {proposal.reason}. {cause}."
        if not was_known:
            log.info("The autoscaler is held up: %s", self._obstacle)
        return change.state != "refused"
