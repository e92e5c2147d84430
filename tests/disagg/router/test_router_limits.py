"""Clients that ask for too much, send too slowly or read nothing. The engines are doubles."""

import asyncio
import gc
import gzip
import json
import resource
import select
import socket
import tracemalloc
import weakref
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import pytest
import requests

from disagg.router.admission import Turns
from disagg.router.apis.text.tokenizer import ModelTokenizer
from disagg.router.backends.native import NativeAttempt
from disagg.router.http import OPEN_PATHS
from disagg.router.memory import Account, MemoryBudget
from disagg.router.shared import RouterTable
from tests.deployments import eventually
from tests.engine_double import double_stack
from tests.local_stack import events, random_prompt

CHAT = "/v1/chat/completions"
LIMITS = "disagg.router.limits"
MEGABYTES_OF_OUTPUT = dict(prompt="Hi", n=16, max_tokens=600, logprobs=20, return_tokens_as_token_ids=True)


@pytest.fixture(scope="module")
def shared(tiny):
    with double_stack(tiny("llama")) as stack:
        yield stack


@pytest.fixture
def stack(tiny, monkeypatch):
    monkeypatch.setattr("disagg.router.connections.SWEEP_SECONDS", 0.05)
    with double_stack(tiny("llama"), max_queued_requests=16) as stack:
        yield stack


def connect(stack, data=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(50)  # less than any of the router's own limits
    client.connect(("127.0.0.1", stack.port))
    with suppress(ConnectionError):
        client.sendall(data)
    return client


def head(length):
    return b"POST /v1/completions HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n" % length


def send(stack, **body):
    data = json.dumps(body).encode()
    return connect(stack, head(len(data)) + data)


def status_of(client):
    return int(client.recv(12, socket.MSG_WAITALL)[9:])


def read_until_closed(client):
    received = bytearray()
    with suppress(ConnectionResetError):
        while data := client.recv(1 << 16):
            received += data
    return received


def held_bytes(stack):
    return stack.router._admission.memory.used


def test_choices_share_their_prompt_even_while_the_engines_read_nothing(tiny):
    with double_stack(tiny("llama")) as stack:
        for engine in stack.engines.values():
            engine.reading = engine.stepping = False  # it still reads one batch, which must not finish
        body = dict(prompt=[random_prompt(32_000, seed) for seed in range(2)], n=128, max_tokens=2)
        tracemalloc.start()
        try:
            with closing(send(stack, **body)) as client:
                eventually(lambda: stack.total("active_requests", "decode") == 256)
                assert tracemalloc.get_traced_memory()[0] < 15 << 20  # a copy for each choice would take 31 MiB
                tracemalloc.stop()
                for engine in stack.engines.values():
                    engine.reading = engine.stepping = True
                assert status_of(client) == 200
        finally:
            tracemalloc.stop()


def test_the_loop_gets_turns_between_choices(shared, monkeypatch):
    monkeypatch.setattr("disagg.router.admission.TURN_SECONDS", 0)
    in_this_pass, counts = [], []

    def start(attempt, *arguments, real=NativeAttempt.__init__):
        in_this_pass.append(attempt)
        counts.append(len(in_this_pass))
        asyncio.get_running_loop().call_soon(in_this_pass.clear)
        real(attempt, *arguments)

    monkeypatch.setattr(NativeAttempt, "__init__", start)
    assert shared.post(prompt="Hi", n=64, max_tokens=2).ok
    assert len(counts) == 64 and max(counts) <= 2


def test_short_work_shares_a_turn_and_a_cancelled_waiter_blocks_nobody(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("disagg.router.admission.time", SimpleNamespace(monotonic=lambda: clock[0]))

    async def count_passes():
        turns = Turns()

        async def long_work():
            await turns.take()
            clock[0] += 1

        _, *waiters = map(asyncio.ensure_future, [long_work(), *(turns.take() for _ in range(400))])
        await asyncio.sleep(0)
        assert not any(waiter.done() for waiter in waiters)
        for waiter in waiters[:200]:
            waiter.cancel()
        for num_passes in range(100):
            if all(waiter.done() for waiter in waiters):
                return num_passes
            await asyncio.sleep(0)
        return None

    assert asyncio.run(count_passes()) in range(8)


def test_a_refusal_comes_before_the_body(stack):
    stack.engines["decode-0"].stepping = False
    with closing(send(stack, prompt="Hi", n=16)):
        eventually(lambda: stack.status()["active_requests"] == 16)
        with closing(connect(stack, head(1000))) as client:
            assert status_of(client) == 429
        assert stack.post(prompt="x" * (4 << 20)).status_code == 429  # a client that sends it all still learns why
        assert stack.post("/tokenize", prompt="Hi").ok
    eventually(lambda: not stack.status()["active_requests"])
    with closing(connect(stack, head(9 << 20))) as client:
        assert status_of(client) == 413


@pytest.mark.parametrize(
    ("path", "make_body", "named"),
    [
        ("/v1/completions", lambda: dict.fromkeys(map(str, range(300_000)), 0), "more than 250000"),
        ("/v1/completions", lambda: dict(prompt="Hi", metadata=[[]] * 300_000), "more than 250000"),
        (CHAT, lambda: dict(messages=[dict(role="user", content=[dict(type="text", text="")] * 60_000)]), "250000"),
        ("/v1/completions", lambda: dict(prompt="Hi", logit_bias=dict.fromkeys(map(str, range(2000)), "x")), "1024"),
        ("/detokenize", lambda: dict(tokens=[5] * 300_000), "the limit is 262144"),
        ("/tokenize", lambda: dict(prompt="x" * 263_000), "262144"),
        ("/tokenize", lambda: dict(prompt="<turn>" * 200_000), "1048576"),
    ],
)
def test_a_body_over_a_limit_is_refused_by_that_limit(shared, path, make_body, named):
    reply = shared.post(path, **make_body())
    assert reply.status_code == 400 and named in reply.json()["error"]["message"]


def test_what_is_inside_strings_does_not_count_as_structure(shared):
    assert shared.post(prompt="Hi", metadata={"text": '\\"[{' * 300_000, "path": "\\"}).ok


def test_a_compressed_body_is_bounded_by_what_it_expands_to(shared):
    def post(data):
        url, headers = f"{shared.url}/v1/completions", {"Content-Encoding": "gzip"}
        return requests.post(url, data=gzip.compress(data), headers=headers, timeout=30).status_code

    assert (post(b'{"prompt": "Hi"}'), post(b" " * (9 << 20))) == (200, 413)


def test_a_prompt_that_cannot_fit_is_neither_decoded_nor_tokenized_whole(shared, monkeypatch):
    sizes = []
    [model] = shared.router._models.by_version.values()
    encode = model.tokenizer._backend.encode_batch_fast
    spy = SimpleNamespace(encode_batch_fast=lambda texts, **more: sizes.append(len(texts[0])) or encode(texts, **more))
    monkeypatch.setattr(model.tokenizer, "_backend", spy)
    monkeypatch.setattr(ModelTokenizer, "decode", lambda _, token_ids: sizes.append(len(token_ids)) or "")
    for prompt in ([5] * 100_000, "x" * 190_000):
        assert shared.post(prompt=prompt, echo=True).json()["error"]["code"] == "context_length_exceeded"
    assert max(sizes) <= 32768


def test_finished_choices_give_up_their_places_and_a_late_reader_gets_everything(stack):
    with stack.post(**MEGABYTES_OF_OUTPUT, stream=True) as unread:
        eventually(lambda: stack.post(prompt="Hi", n=16).ok, 50)
        assert len(list(events(unread))) == 16 * 600
    eventually(lambda: stack.status()["active_requests"] == 0 and held_bytes(stack) == 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_reads_nothing_is_cut_off(stack, monkeypatch, stream):
    monkeypatch.setattr(f"{LIMITS}.UNREAD_SECONDS", 0.3)
    with closing(send(stack, **MEGABYTES_OF_OUTPUT, stream=stream)) as client:
        assert status_of(client) == 200
        eventually(lambda: stack.status()["active_requests"] == 0, 50)
        assert not read_until_closed(client).endswith((b"0\r\n\r\n", b"}}}"))
    eventually(lambda: held_bytes(stack) == 0)


def test_unread_output_is_bounded_in_total_and_its_owner_pays(stack, monkeypatch):
    monkeypatch.setattr(f"{LIMITS}.MAX_HELD_BYTES", 1 << 20)
    endless = MEGABYTES_OF_OUTPUT | dict(n=8, max_tokens=30_000)
    with closing(send(stack, **endless, stream=True)) as client:
        assert status_of(client) == 200
        eventually(lambda: stack.post(prompt="Hi").raise_for_status() or not stack.status()["active_requests"], 50)
    reply = stack.post(**endless)
    assert reply.status_code in (400, 429) and "1 MiB" in reply.text
    eventually(lambda: held_bytes(stack) == 0 and not stack.total("active_requests"))


def test_stalled_uploads_are_bounded_in_total_and_keep_no_small_request_out(stack, monkeypatch):
    monkeypatch.setattr(f"{LIMITS}.MAX_HELD_BYTES", 4 << 20)
    with ExitStack() as clients:
        uploads = []
        for _ in range(8):
            uploads.append(clients.enter_context(connect(stack, head(1 << 20) + b" " * 1000)))
            assert stack.post("/tokenize", prompt="Hi").ok and held_bytes(stack) <= 4 << 20
        assert status_of(uploads[-1]) == 429
    eventually(lambda: held_bytes(stack) == 0)


def test_newcomers_never_evict_an_answer_that_is_being_read(tiny, monkeypatch):
    monkeypatch.setattr(f"{LIMITS}.MAX_HELD_BYTES", 1 << 20)
    with double_stack(tiny("llama"), ["colocated-0"]) as stack, ExitStack() as clients:
        stream = events(stack.post(prompt="y" * 30_000, max_tokens=2000, stream=True))
        next(stream)
        stack.engines["colocated-0"].stepping = False
        newcomers = [clients.enter_context(send(stack, prompt="x" * 8000)) for _ in range(30)]
        refused = eventually(lambda: (ready := select.select(newcomers, [], [], 0)[0])[14:] and ready)
        assert {status_of(client) for client in refused} == {429}
        stack.engines["colocated-0"].stepping = True
        assert list(stream)[-1]["choices"][0]["finish_reason"] == "length"


def test_protected_memory_is_bounded_and_leaves_room_for_small_requests_and_other_tenants(monkeypatch):
    monkeypatch.setattr(f"{LIMITS}.MAX_HELD_BYTES", 8 << 20)
    budget, evicted = MemoryBudget(RouterTable.create()), []
    budget.num_tenants = 2
    for name, size in [*((f"a{number}", 1 << 20) for number in range(10)), ("a-small", 1000), ("b", 1 << 20)]:
        account = Account(budget, lambda error, name=name: evicted.append(name), tenant=name[0])
        account.add(size)
        account.protect()
    assert evicted == ["a8", "a9"]


def test_the_largest_account_is_evicted_and_among_equals_the_last_to_come(monkeypatch):
    monkeypatch.setattr(f"{LIMITS}.MAX_HELD_BYTES", 1000)
    budget, evicted = MemoryBudget(RouterTable.create()), []
    accounts = {name: Account(budget, lambda error, name=name: evicted.append(name)) for name in "abcde"}
    for name, size in [("a", 900), ("a", -800), ("b", 400), ("c", 400), ("d", 400), ("d", 900), ("e", 200)]:
        accounts[name].add(size)
    assert (evicted, budget.used) == (["d", "c"], 700)


def test_unfinished_headers_count_as_memory_too(stack, monkeypatch):
    monkeypatch.setattr(f"{LIMITS}.MAX_HELD_BYTES", 1 << 15)
    with closing(connect(stack, b"GET /health HTTP/1.1\r\n" + long_headers(6))) as client:
        assert status_of(client) in (400, 429) and held_bytes(stack) == 0


def long_headers(count):
    return b"".join(b"X-%d: %s\r\n" % (number, b"x" * 8000) for number in range(count))


def test_headers_are_limited_for_each_request_and_a_body_does_not_count(stack):
    body = b'{"prompt": "Hi", "max_tokens": 1}'.ljust(200_000)

    def request(num_headers):
        return head(len(body))[:-2] + long_headers(num_headers) + b"\r\n" + body

    with closing(connect(stack, request(8) * 3 + head(0)[:-2] + b"Connection: close\r\n\r\n")) as pipelining:
        assert read_until_closed(pipelining).count(b"HTTP/1.1 200") == 3
    with closing(connect(stack, request(9))) as client:
        assert status_of(client) == 431


def test_uploads_take_turns_so_that_a_pass_of_the_loop_reads_a_bounded_amount(stack, monkeypatch):
    connections = stack.router._connections
    monkeypatch.setattr("disagg.router.connections.SHORT_READ_BYTES", 128)
    monkeypatch.setattr("disagg.router.connections.READ_BYTES", 1024)
    monkeypatch.setattr("disagg.router.connections.READ_BYTES_PER_PASS", 2048)
    passes, end_pass = [], connections._end_pass
    monkeypatch.setattr(connections, "_end_pass", lambda: (passes.append(connections._bytes_in_pass), end_pass()))
    with ExitStack() as clients:
        uploads = [clients.enter_context(send(stack, prompt="Hi", user="x" * 100_000)) for _ in range(4)]
        assert [status_of(upload) for upload in uploads] == [200] * 4
    assert 2048 <= max(passes) <= 2048 + 1024 + 4 * 128


def test_a_small_request_passes_the_large_ones_that_wait_in_line(stack, monkeypatch):
    monkeypatch.setattr("disagg.router.connections.READ_BYTES_PER_PASS", 0)  # the line never moves
    with closing(send(stack, prompt="Hi", user="x" * 10_000)) as upload:
        eventually(lambda: stack.router._connections._readers_in_line)
        assert stack.post(prompt="Hi").ok and held_bytes(stack) < 10_000
        monkeypatch.undo()
        assert status_of(upload) == 200


def test_a_crowd_of_requests_waits_in_line_and_health_checks_pass_it(stack, monkeypatch):
    def arrive():  # this blocks the router's loop, so all is sent before any of them is accepted
        crowd.extend(clients.enter_context(send(stack, prompt="Hi")) for _ in range(4))
        checks = [f"GET {path} HTTP/1.1\r\nHost: here\r\n\r\n".encode() for path in OPEN_PATHS]
        return [clients.enter_context(connect(stack, check)) for check in checks]

    connections = stack.router._connections
    monkeypatch.setattr("disagg.router.connections.REQUESTS_PER_PASS", 0)  # the line never moves
    with ExitStack() as clients:
        crowd = [clients.enter_context(send(stack, prompt="Hi"))]
        eventually(lambda: connections._requests_in_line)
        assert [status_of(check) for check in stack.router._call_on_loop(arrive)] == [200] * len(OPEN_PATHS)
        assert len(connections._sockets_in_line) == 4 and not select.select(crowd, [], [], 0)[0]
        monkeypatch.setattr("disagg.router.connections.REQUESTS_PER_PASS", 2)
        assert [status_of(client) for client in crowd] == [200] * 5


def test_a_stalled_upload_and_a_silent_connection_are_timed_out(stack, monkeypatch):
    monkeypatch.setattr(f"{LIMITS}.UPLOAD_SECONDS", 0.3)
    stack.engines["decode-0"].stepping = False
    with ExitStack() as clients:
        waiting = clients.enter_context(send(stack, prompt="Hi"))
        upload, *silent = (clients.enter_context(connect(stack, data)) for data in (head(9) + b"{", b"", b"GET / HT"))
        assert status_of(upload) == 408
        monkeypatch.setattr(f"{LIMITS}.IDLE_SECONDS", 0.3)  # only now, or a pause could cut off the other two as idle
        assert [read_until_closed(client) for client in silent] == [b"", b""]
        stack.engines["decode-0"].stepping = True
        assert status_of(waiting) == 200  # it was the router that kept this one waiting


def test_idle_connections_make_way_for_new_ones(tiny, monkeypatch):
    monkeypatch.setattr(f"{LIMITS}.MAX_CONNECTIONS", 8)
    with double_stack(tiny("llama"), max_queued_requests=4) as stack, ExitStack() as clients:
        idle = [clients.enter_context(connect(stack)) for _ in range(12)]
        assert stack.post(prompt="Hi").ok
        assert [status_of(client) for client in idle[:5]] == [429] * 5


def test_a_crowd_is_accepted_in_a_few_passes_of_the_loop(stack):
    async def count_accepted(clients):
        for _ in range(50):  # this blocks the router's loop, so they all wait in the kernel
            clients.enter_context(connect(stack))
        for _ in range(10):
            await asyncio.sleep(0)
        return len(stack.router._connections.open)

    with ExitStack() as clients:
        assert stack.router._run_on_loop(count_accepted(clients)) >= 50


def test_the_soft_limit_on_descriptors_is_raised(tiny):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    with double_stack(tiny("llama"), []):
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)


def test_an_ended_request_is_freed_without_the_garbage_collector(stack, monkeypatch):
    """What a crowd left to the collector would pause every stream."""
    owners, open_account = [], Account.__init__

    def record_owner(account, budget, on_evict, *tenant):
        owners.append(weakref.ref(on_evict.__self__))
        open_account(account, budget, on_evict, *tenant)

    monkeypatch.setattr(Account, "__init__", record_owner)
    gc.disable()
    try:
        for options, status in [({}, 200), ({"stream": True}, 200), ({"n": 2}, 200), ({"n": 0}, 400)] * 3:
            with closing(send(stack, prompt="Hi", max_tokens=1, **options)) as client:
                assert status_of(client) == status
        assert len(owners) == 24  # each request's connection and its ticket
        # A variable of the sweep's loop, and one of the engine's reader, may still hold the last that each has seen.
        eventually(lambda: sum(owner() is not None for owner in owners) <= 2, 10)
    finally:
        gc.enable()
