"""The steps that the device is running: how long each takes, and when to plan the next."""

from collections import deque
from math import inf
from typing import NamedTuple

from disagg.scheduler.plan import StepPlan

MAX_STEPS_IN_FLIGHT = 2  # the next step is planned and launched while the GPU runs this one


class _Step(NamedTuple):
    plan: StepPlan
    launch_time: float
    planning_delay: float  # seconds from its start until the next step may be planned


class StepsInFlight:
    def __init__(self, pipeline_stages: int) -> None:
        self._steps: deque[_Step] = deque()
        self._limit = MAX_STEPS_IN_FLIGHT + pipeline_stages - 1  # one more for each further pipeline stage
        self._last_finish_time = 0.0

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def planning_time(self) -> float:
        """When the next step may be planned. Infinite while too many are in flight."""
        if len(self._steps) >= self._limit:
            return inf
        return max((self._start_time(step) + step.planning_delay for step in self._steps), default=-inf)

    def add(self, plan: StepPlan, launch_time: float, planning_delay: float) -> None:
        self._steps.append(_Step(plan, launch_time, planning_delay))

    def finish_oldest(self, now: float) -> tuple[StepPlan, float]:
        """Returns its plan, and the seconds that it took."""
        step = self._steps.popleft()
        seconds = now - self._start_time(step)
        self._last_finish_time = now
        return step.plan, seconds

    def _start_time(self, step: _Step) -> float:
        """The device starts a step when it has been launched and the one before it has finished."""
        return max(step.launch_time, self._last_finish_time)
