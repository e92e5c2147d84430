"""Keeps generations unfinished for as long as a test needs, however fast the machine is."""

import math

from disagg.scheduler.scheduler import Scheduler


class TokenGate:
    """An engine of this process plans no step while one of its running sequences has `limit` output tokens.

    It still moves KV, takes aborts and can be stopped. A step that is in flight may add one more token.
    """

    def __init__(self, monkeypatch, limit):
        self.limit = limit
        schedule = Scheduler.schedule

        def gated_schedule(scheduler):
            is_held = any(sequence.num_output_tokens >= self.limit for sequence in scheduler.running)
            return None if is_held else schedule(scheduler)

        monkeypatch.setattr(Scheduler, "schedule", gated_schedule)

    def open(self):
        self.limit = math.inf
