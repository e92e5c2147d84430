"""Links that fail, between doubles of engines."""

import pytest
import requests

from disagg.router.backends import links
from tests.deployments import eventually
from tests.engine_double import double_stack


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("disagg.router.pool.FIRST_RETRY_SECONDS", 0.02)
    monkeypatch.setattr("disagg.router.pool.MAX_RETRY_SECONDS", 0.1)
    monkeypatch.setattr(links, "GRACE_SECONDS", 0.2)


def ask(stack, route=None):
    headers = {"X-Disagg-Route": route, "X-Request-Id": "client"}
    return requests.post(f"{stack.url}/v1/completions", json={"prompt": "Hi"}, headers=headers, timeout=50)


def test_a_link_that_loses_every_frame_is_marked_avoided_retried_and_shown(tiny):
    with double_stack(tiny("llama"), ["prefill-0", "prefill-1", "decode-0"]) as stack:
        lossy = stack.engines["prefill-0"]
        lossy.loses_frames = True
        assert all(ask(stack).ok for _ in range(10))
        assert lossy.requests.count("client") == 1
        assert stack.link_errors() == {"prefill-0": "a frame did not come"}
        eventually(lambda: lossy.num_links >= 3)
        assert "a frame did not come" in ask(stack, "prefill-0,decode-0").json()["error"]["message"]
        assert lossy.requests.count("client") == 1

        lossy.loses_frames = False
        stack.engines["decode-0"].probes_to_revoke = 2
        eventually(lambda: not stack.link_errors())
        assert all(ask(stack).ok for _ in range(4)) and lossy.requests.count("client") > 1


def test_when_every_link_fails_requests_get_a_503_with_the_cause_until_one_works(tiny):
    with double_stack(tiny("llama")) as stack:
        stack.engines["prefill-0"].loses_frames = True
        eventually(lambda: "No link works" in ask(stack).text)
        reply = ask(stack)
        assert reply.status_code == 503 and "a frame did not come" in reply.text
        assert requests.get(f"{stack.url}/health", timeout=30).status_code == 503
        assert ask(stack, "decode-0").ok

        stack.engines["prefill-0"].loses_frames = False
        eventually(lambda: ask(stack).ok)


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [(dict(link_error="different models"), "different models"), (dict(answers_links=False), "did not answer")],
)
def test_a_request_does_not_wait_for_a_link_that_cannot_connect(tiny, monkeypatch, behaviour, cause):
    async def ask_to_link(engine, peer, sending, real=links._ask_to_link):
        """Only a silent engine gets a short timeout, which a pause could make any other miss."""
        monkeypatch.setattr(links, "LINK_TIMEOUT_SECONDS", 60 if stack.engines[engine.name].answers_links else 0.5)
        return await real(engine, peer, sending)

    monkeypatch.setattr(links, "_ask_to_link", ask_to_link)
    with double_stack(tiny("llama"), ["prefill-0"]) as stack:
        stack.start("decode-0", **behaviour)
        reply = ask(stack)
        assert reply.status_code == 503 and cause in reply.text and cause in stack.link_errors()["prefill-0"]
        stack.start("decode-1")
        assert ask(stack).ok
