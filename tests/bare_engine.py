"""A scheduler and a runner, stepped by hand."""

from array import array
from collections import deque

import torch
from tokenizers import Tokenizer

from disagg.cache.groups import CacheGroups
from disagg.cache.manager import CacheManager
from disagg.checkpoint.hub import read_config
from disagg.checkpoint.loader import SafetensorsLoader
from disagg.kernels import reference
from disagg.layers.context import Communicator
from disagg.models import parse_config
from disagg.prompt import Prompt
from disagg.protocol import AddRequest, SamplingParams, TokenOutput
from disagg.runner.adapters import Adapters
from disagg.runner.model_runner import ModelRunner
from disagg.scheduler.mask_jobs import ConstraintManager
from disagg.scheduler.scheduler import Scheduler
from tests.local_stack import SETTINGS, random_prompt
from tests.tiny_models import VOCAB

EOS = 0


class Engine:
    def __init__(self, folder, num_blocks=100, settings=SETTINGS, config=None, kernels=reference, adapters=()):
        model = (config or parse_config(read_config(str(folder)))).build(settings, Communicator(), Communicator())
        for part in filter(None, (model, model.draft)):
            part.load(SafetensorsLoader(folder, torch.device("cpu")), kernels)
        groups = CacheGroups(model.cache_specs, settings)
        slots = Adapters(model, settings.max_loras, torch.device("cpu")) if adapters else None
        for adapter in adapters:
            slots.add(adapter)
        self.runner = ModelRunner(model, groups, num_blocks, settings, torch.device("cpu"), adapters=slots)
        self.constraints = ConstraintManager(folder, VOCAB)
        self.scheduler = Scheduler(settings, CacheManager(groups, num_blocks, True), self.constraints)
        self.decode = Tokenizer.from_file(str(folder / "tokenizer.json")).decode
        self.answers, self.reasons = {}, {}
        self.overlaps = bool(settings.speculate)  # then a step is planned before the last one's result is known

    def add(self, name, resumed=(), prompt=None, adapter="", **options):
        options = dict(max_tokens=40, temperature=1.0, seed=name, stop_tokens=(EOS,), presence_penalty=0.3) | options
        prompt = prompt or random_prompt(20, name)
        whole = Prompt(array("i", [*prompt, *resumed]).tobytes(), adapter=adapter)
        self.answers[name] = list(resumed)
        self.scheduler.add_request(AddRequest(name, "", whole, len(prompt), SamplingParams(**options)))

    @torch.inference_mode()
    def run(self, until=None):
        scheduler, in_flight = self.scheduler, deque()

        def finish_steps(num_left):
            while len(in_flight) > num_left:
                scheduler.update(*in_flight.popleft())

        while scheduler.sequences and until not in self.reasons:
            if plan := scheduler.schedule():
                step, masks = self.runner.prepare(plan), None
                while not step.forward.finished:
                    step.forward.advance()
                if plan.needs_masks:
                    finish_steps(0)
                    masks = scheduler.token_masks(plan, step.drafts.result().token_ids)
                in_flight.append((plan, self.runner.sample(step, masks).result()))
            finish_steps(1 if plan and self.overlaps else 0)
            for output in scheduler.outbox.messages[""]:
                if isinstance(output, TokenOutput):
                    self.answers[output.id].append(output.token)
                    if output.finish_reason:
                        self.reasons[output.id] = output.finish_reason
            scheduler.outbox.messages[""].clear()
        return self.answers
