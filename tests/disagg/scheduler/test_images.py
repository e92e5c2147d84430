"""Scheduling the vision tower, on a real scheduler with a pretend router and a pretend device."""

import random
from array import array
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from statistics import median
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disagg.cache.encoder_cache import EncoderCache
from disagg.cache.groups import AttentionSpec, CacheGroups
from disagg.cache.manager import CacheManager
from disagg.images import Image, TowerShape
from disagg.prompt import Prompt
from disagg.protocol import AddRequest, Pixels, PixelsWanted, ReservationRevoked, SamplingParams, TokenOutput
from disagg.scheduler.mask_jobs import ConstraintManager
from disagg.scheduler.plan import StepResult
from disagg.scheduler.scheduler import Scheduler
from tests.local_stack import SETTINGS

QWEN = TowerShape(num_layers=27, width=1152, mlp_width=4304, patch_size=16, patches_per_token=4, max_tokens=16384)


def pixels_of(image):
    return image.digest[: image.num_bytes]


class Engine:
    """It checks each plan as a runner would need it to be."""

    def __init__(self, tower, num_blocks=5000, **options):
        options = replace(SETTINGS, **dict(max_model_len=40_000) | options)
        cache = CacheManager(CacheGroups([AttentionSpec(2, 1, 8)], options), num_blocks, True)
        self.scheduler = Scheduler(options, cache, ConstraintManager(Path(), 9), tower)
        self.tower, self.prompts, self.wanted, self.finished = tower, [], [], set()
        self.rows, self.encoding = {}, None

    def add(self, *parts, max_tokens=1):
        """A part is a number of text tokens, or an image's (name, tokens)."""
        images, length = [], 0
        for part in parts:
            if isinstance(part, tuple):
                images.append(Image(length, part[1], sha256(repr(part).encode()).digest(), 2, 2))
            length += part[1] if isinstance(part, tuple) else part
        self.prompts.append(Prompt(array("i", [1] * length).tobytes(), images=tuple(images)))
        name = len(self.prompts) - 1
        self.scheduler.add_request(AddRequest(name, "", self.prompts[name], length, SamplingParams(max_tokens)))
        return name

    def send_pixels(self):
        for wanted in self.wanted:
            data = pixels_of(self.prompts[wanted.id].images[wanted.image])
            for offset in (0, 6):
                self.scheduler.on_pixels(Pixels(wanted.id, wanted.image, offset, data[offset : offset + 6]))
        self.wanted.clear()

    def step(self):
        """The plan, and its seconds on a device like an H100."""
        seconds = 0.0
        if plan := self.scheduler.schedule():
            self._check(plan)
            seconds = 0.005 + 2e-5 * plan.num_tokens + (plan.images.flops / 4e14 if plan.images else 0)
            self.scheduler.update(plan, StepResult({chunk.id: [2] for chunk in plan.chunks if chunk.sample}))
            self.scheduler.chunking.record(plan, seconds)
        messages = self.scheduler.outbox.take_messages().get("", [])
        self.wanted += [each for each in messages if isinstance(each, PixelsWanted)]
        self.finished |= {each.id for each in messages if isinstance(each, TokenOutput) and each.finish_reason}
        self.finished |= {each.id for each in messages if isinstance(each, ReservationRevoked)}  # back to the router
        return plan, seconds

    def steps_until_done(self, name):
        steps = []
        while name not in self.finished:
            self.send_pixels()
            steps.append(self.step())
            assert len(steps) < 5000, "it makes no progress"
        return [(plan, seconds) for plan, seconds in steps if plan]

    def _check(self, plan):
        uses = {}
        if images := plan.images:
            assert sum(images.cached.values()) <= self.tower.cache_tokens(self.scheduler.settings.max_model_len)
            self.rows = {key: min(rows, images.cached[key]) for key, rows in self.rows.items() if key in images.cached}
            for encode in images.encodes:
                assert not encode.pixels or b"".join(encode.pixels) == pixels_of(encode.image)
                key, layers = (encode.key, 0) if encode.pixels else self.encoding
                self.encoding = (key, layers + encode.num_layers)
                assert key == encode.key and self.encoding[1] <= self.tower.num_layers
                if self.encoding[1] == self.tower.num_layers:
                    self.rows[key] = encode.image.num_tokens
            uses = {(use.id, use.image): use.key for use in images.uses}
        for chunk in plan.chunks:
            for index, image in enumerate(self.prompts[chunk.id].images):
                if image.start < chunk.end and chunk.start < image.end:
                    key = uses.pop((chunk.id, index))
                    assert key.endswith(image.digest) and self.rows[key] >= image.end - max(image.start, chunk.start)
                    assert chunk.end >= image.end or not self.tower.is_bidirectional
        assert not uses


@pytest.mark.parametrize("target_ms", [15, 30])
def test_encoding_keeps_the_target_while_streams_run(target_ms):
    """The tower alone takes 37 ms for each screenshot."""
    engine = Engine(QWEN, target_gap_ms=target_ms, max_num_batched_tokens=8192)
    [(alone, seconds)] = engine.steps_until_done(engine.add(5, ("idle", 2040), 20))
    assert alone.num_tokens == 2065 and seconds > 0.07
    engine.add(100, max_tokens=30_000)
    engine.steps_until_done(engine.add(5, ("first", 2040), 20))
    steps = [step for name in "abc" for step in engine.steps_until_done(engine.add(5, (name, 2040), 20))]
    assert max(seconds for _, seconds in steps) < 1.1 * target_ms / 1e3
    assert median(seconds for plan, seconds in steps if plan.images) > 0.7 * target_ms / 1e3


def test_a_prompt_that_waits_for_pixels_holds_up_no_other():
    engine = Engine(QWEN)
    slow, text = engine.add(5, ("slow", 20), 5), engine.add(100)
    engine.step()
    assert engine.finished == {text} and engine.wanted == [PixelsWanted(slow, 0)]
    assert engine.step() == (None, 0)


def test_a_second_sequence_asks_for_the_pixels_that_an_aborted_one_had_asked_for():
    engine = Engine(QWEN)
    first, second = engine.add(5, ("same", 20), 5), engine.add(6, ("same", 20), 5)
    engine.step()
    assert engine.wanted == [PixelsWanted(first, 0)]
    engine.scheduler.abort(first)
    assert len(engine.steps_until_done(second)) == 1


def test_eviction_keeps_an_images_tail_for_another_round():
    cache = EncoderCache(capacity=100, tail_tokens=10)
    for key in (b"a", b"b", b"c"):
        assert cache.allocate(key, 45, pinned=())
    assert cache.kept == {b"a": 10, b"b": 45, b"c": 45}
    assert not cache.allocate(b"d", 45, pinned={b"b", b"c"}) and cache.allocate(b"d", 55, pinned={b"c"})
    assert cache.kept == {b"c": 45, b"d": 55}


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.booleans(), st.sampled_from([None, 6]), st.sampled_from([9, 64, 500]))
def test_any_load_finishes_under_aborts_preemption_and_small_caches(seed, is_bidirectional, target_ms, step_tokens):
    rng = random.Random(seed)
    tower = replace(QWEN, num_layers=4, patches_per_token=200, max_tokens=60, is_bidirectional=is_bidirectional)
    with (
        patch("disagg.images.MIN_ENCODER_CACHE_TOKENS", 0),
        patch("disagg.scheduler.images.PREFETCH_BYTES", 24),
        patch("disagg.scheduler.images.COMPUTE_BOUND_TOKENS", 10),
    ):
        engine = Engine(tower, 90, block_size=4, target_gap_ms=target_ms, max_num_batched_tokens=step_tokens)
        names = []
        for _ in range(12):
            images = [(rng.randrange(2), rng.choice([1, 25, 60])) for _ in range(rng.randrange(4))]
            parts = [part for image in images for part in (rng.choice([1, 3, 20]), image)]
            names.append(engine.add(*parts, rng.randint(1, 3), max_tokens=rng.randint(1, 60)))
            for _ in range(rng.randrange(5)):
                if rng.random() < 0.5:
                    engine.send_pixels()
                engine.step()
            if rng.random() < 0.3:
                engine.scheduler.abort(names.pop(rng.randrange(len(names))))
        for name in names:
            engine.steps_until_done(name)
    assert not engine.scheduler.sequences
