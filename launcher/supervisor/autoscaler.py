"""The autoscaler's loop: it samples the router's load, and queues the changes that the policy proposes."""

import asyncio
import logging
import time
from typing import Any, NoReturn

from disagg.router.status import InstanceState
from launcher.config.deployment import SECTIONS
from launcher.ray.router_actor import RouterReport
from launcher.supervisor.autoscaling import AutoscaleLimits, AutoscalePolicy, LoadSample, Proposal
from launcher.supervisor.changes import ChangeQueue
from launcher.supervisor.supervisor import Supervisor
from launcher.text import first_sentence

SAMPLE_SECONDS = 0.5
REFUSED_PAUSE_SECONDS = 15  # before retrying counts that did not fit, since planning reserves every free GPU
FAILED_PAUSE_SECONDS = 300  # before retrying counts whose new instance failed to start
log = logging.getLogger(__name__)


class Autoscaler:
    """It runs in every deployment, as `disagg apply` can turn it on."""

    def __init__(self, supervisor: Supervisor, queue: ChangeQueue) -> None:
        self._supervisor = supervisor
        self._queue = queue
        self._policy: AutoscalePolicy | None = None
        self._last_report: tuple[float, RouterReport] | None = None  # with its time
        self._paused_until: dict[tuple[int, ...], float] = {}  # by counts
        self._obstacle: str | None = None  # why it cannot scale as it wants to

    def to_json(self) -> dict[str, Any] | None:
        """For `disagg status`. None while autoscaling is off."""
        target = self._queue.target
        if not target.config.autoscale:
            return None
        bounds = AutoscaleLimits.of(target.resolved).bounds
        roles = {str(section): {"min": least, "max": most} for section, (least, most) in bounds.items()}
        return roles | {"obstacle": self._obstacle}

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            if self._supervisor.context.pause.holds_requests:  # an idle engine says nothing about the load then
                self._policy = self._last_report = None
            elif self._queue.target.config.autoscale:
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
        """None while instances or routers are starting or stopping, since the load is not representative then."""
        routers = self._supervisor.routers
        report = await routers.fetch_report()
        now = time.monotonic()
        earlier = self._last_report
        self._last_report = (now, report) if report.status.instances else None

        rows = [row for row in report.status.instances if row.state is not InstanceState.FAILED]
        all_ready = all(row.state is InstanceState.READY for row in rows) and {row.role for row in rows} == {*SECTIONS}
        if earlier is None or self._queue.busy or not (self._supervisor.launched and routers.in_sync and all_ready):
            return None
        then, before = earlier
        num_tokens = report.itl_count - before.itl_count
        itl_ms = 1000 * (report.itl_seconds - before.itl_seconds) / num_tokens if num_tokens else 0
        return LoadSample.of(now, rows, num_tokens / (now - then), itl_ms)

    async def _try(self, proposal: Proposal) -> bool:
        """Returns False if nothing was changed, so that the next proposal can be tried."""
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
        cause = first_sentence(str(change.error))  # the rest is advice for someone who runs a command
        self._obstacle = f"it wants {key[0]} prefill and {key[1]} decode instances, as {proposal.reason}. {cause}."
        if not was_known:
            log.info("The autoscaler is blocked: %s", self._obstacle)
        return change.state != "refused"
