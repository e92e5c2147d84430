"""A request that crashes whatever runs it, among others that do not. The engines are real."""

import os
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import pytest

from disagg.router.server import RouterServer
from disagg.router.shared import RouterTable, SharedPort
from disagg.runner.model_runner import ModelRunner
from tests.deployments import eventually
from tests.local_stack import Client, events, local_stack, random_prompt
from tests.token_gate import TokenGate

POISON = [66] * 6
LONG = dict(max_tokens=150, ignore_eos=True, return_token_ids=True, temperature=0)


def crash_on(monkeypatch, is_fatal):
    """`is_fatal` takes the tokens with which a sequence has come to the runner."""

    def prepare(runner, plan, real=ModelRunner.prepare):
        assert not any(is_fatal(array("i", new.token_ids).tolist()) for new in plan.new_sequences), "poison"
        return real(runner, plan)

    monkeypatch.setattr(ModelRunner, "prepare", prepare)


def dead(stack):
    return [name for name, ranks in list(stack.ranks.items()) if not all(each.is_alive() for each in ranks.values())]


@contextmanager
def restarting(stack):
    """Plays the supervisor. Yields the incarnations that have crashed."""
    crashed, done = [], threading.Event()

    def supervise():
        while not done.wait(0.02):
            for name in dead(stack):
                crashed.append(stack.members[name].incarnation)
                stack.set(name, state="restarting")
                stack.start(name)

    with ThreadPoolExecutor(1) as pool:
        stack.errors = SwallowedErrors()
        supervisor = pool.submit(supervise)
        try:
            yield crashed
        finally:
            done.set()
            supervisor.result()


class SwallowedErrors(list):
    """An instance may crash again before `start` has seen it ready."""

    def append(self, error):
        assert "poison" in str(error)


def assert_refused(reply):
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "request_crashes_engine")


@pytest.mark.parametrize("names", [["colocated-0"], ["prefill-0", "decode-0"]])
def test_the_culprit_is_refused_and_the_streams_beside_it_finish(tiny, monkeypatch, names):
    crash_on(monkeypatch, lambda tokens: tokens == POISON)
    instances = {name: {} for name in names}
    with local_stack(tiny("llama"), instances) as stack, restarting(stack) as crashed, ThreadPoolExecutor() as pool:
        prompts = [random_prompt(20, seed) for seed in range(4)]
        expected = [stack.complete(prompt, **LONG)["token_ids"] for prompt in prompts]
        gate = TokenGate(monkeypatch, limit=100)
        streams = [events(stack.post(prompt=prompt, stream=True, **LONG)) for prompt in prompts]
        culprit = pool.submit(stack.post, prompt=POISON)
        eventually(lambda: len(crashed) >= 2)
        gate.open()
        assert_refused(culprit.result())
        assert [[t for chunk in each for t in chunk["choices"][0]["token_ids"]] for each in streams] == expected
        stack.complete("It serves on")
        assert len(crashed) in (3, 4) and set(crashed) == stack.router.crashes_blamed_on_requests()

        stack.stop(names[0])  # so the refusal needs no engine
        assert_refused(stack.post(prompt=POISON))


def test_a_request_that_crashes_only_decode_is_found_and_those_that_came_with_it_are_cleared(tiny, monkeypatch):
    crash_on(monkeypatch, lambda tokens: tokens[:-1] == POISON)
    with local_stack(tiny("llama")) as stack, restarting(stack) as crashed, ThreadPoolExecutor() as pool:
        culprit = pool.submit(stack.post, prompt=POISON, ignore_eos=True, stream=True)
        eventually(lambda: crashed)
        others = [pool.submit(stack.complete, random_prompt(20, seed), max_tokens=2 + seed) for seed in range(5)]
        assert list(events(culprit.result()))[-1]["error"]["code"] == "request_crashes_engine"
        assert [len(other.result()["token_ids"]) for other in others] == [2, 3, 4, 5, 6]
        suspects = stack.router._pool.quarantine.suspects.values()
        assert [each.is_culprit for each in suspects if not each.is_late] == [True]


def test_a_request_that_crashes_late_in_its_answer_is_found_when_it_is_sent_again(tiny, monkeypatch):
    """Each time, it resumes past the step that crashes."""
    started_at = {}

    def prepare(runner, plan, real=ModelRunner.prepare):
        started_at.update({new.id: len(new.token_ids) // 4 for new in plan.new_sequences})
        assert not any(chunk.start == 30 and started_at[chunk.id] == len(POISON) for chunk in plan.chunks), "poison"
        return real(runner, plan)

    monkeypatch.setattr(ModelRunner, "prepare", prepare)
    with local_stack(tiny("llama"), {"colocated-0": {}}) as stack, restarting(stack) as crashed:
        replies = [stack.post(prompt=POISON, max_tokens=40 + number, ignore_eos=True) for number in range(4)]
        assert [reply.status_code for reply in replies] == [200, 200, 400, 400]
        eventually(lambda: len(crashed) == 3)
        assert set(crashed) == stack.router.crashes_blamed_on_requests()


def test_a_suspect_is_kept_off_the_instances_that_it_has_not_harmed(tiny, monkeypatch):
    crash_on(monkeypatch, lambda tokens: tokens == POISON)
    instances = {f"prefill-{n}": {} for n in range(3)} | {"decode-0": {}}
    with local_stack(tiny("llama"), instances) as stack, ThreadPoolExecutor() as pool:
        reply = pool.submit(stack.post, prompt=POISON)
        [spared] = instances.keys() - {"decode-0", *eventually(lambda: dead(stack)[1:] and dead(stack))}
        stack.complete("The third serves on")
        incarnation = stack.members[spared].incarnation
        with restarting(stack) as crashed:
            assert_refused(reply.result())
        assert incarnation not in crashed and spared not in dead(stack)


def test_an_instance_that_crashes_on_every_request_is_not_blamed_on_one(tiny, monkeypatch):
    with local_stack(tiny("llama"), {"colocated-0": {}}) as stack, restarting(stack):
        crash_on(monkeypatch, lambda tokens: len(tokens) > 1)  # all but the warm-up
        assert stack.post(prompt="Hello").status_code == 503
        assert not stack.router.crashes_blamed_on_requests()


@pytest.mark.slow
def test_a_culprit_on_one_router_gets_no_request_on_another_refused(tiny, monkeypatch):
    """Each router has its own port here, so that the test can choose between them."""
    crash_on(monkeypatch, lambda tokens: tokens == POISON)
    monkeypatch.setattr(SharedPort, "open", partial(SharedPort.open, num_routers=2))
    with local_stack(tiny("llama"), {"colocated-0": {}}) as stack:
        first = stack.router
        table = RouterTable(os.dup(first._port.table.descriptor), 2, index=1)
        port = replace(SharedPort.open("127.0.0.1", 0), table=table)
        second = RouterServer(first._settings, stack.folder, stack.config.vocab_size, port=port)
        other = Client(f"http://127.0.0.1:{second.start(list(stack.members.values()))}")
        with closing(second), monkeypatch.context() as patch:
            patch.setattr(first, "update", lambda infos, real=first.update: (real(infos), second.update(infos)))
            with restarting(stack) as crashed, ThreadPoolExecutor() as pool:
                culprit = pool.submit(stack.post, prompt=POISON)

                def keep_asking(seed):
                    while not culprit.done():
                        other.complete(random_prompt(20, seed), max_tokens=3)

                list(pool.map(keep_asking, range(3)))
                assert_refused(culprit.result())
                assert_refused(other.post(prompt=POISON))
                other.complete("It serves on")
                assert len(crashed) in (3, 4)
                eventually(lambda: set(crashed) == second.crashes_blamed_on_requests())
