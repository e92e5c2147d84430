import itertools
import random
from array import array
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kv_transfer import flow_control, probe, receiver, staging
from kv_transfer.connector import TIMEOUT, Connector
from kv_transfer.layout import KVLayout
from kv_transfer.messages import (
    Link,
    LinkReady,
    Receive,
    Release,
    Send,
    SendFrom,
    StartDeadline,
    TransferDone,
    TransferFailed,
    Unlink,
)
from kv_transfer.nixl_transport import NixlTransport
from kv_transfer.tensor import TORCH_DTYPES, KVTensor, slots_of
from tests.deployments import eventually
from tests.kv_transfer.test_layout import layout_pairs

LAYOUT = KVLayout(8, 2, 2, 64, "float32", 1)


class MemoryTransport:
    """A network in a dict, for tests that need hundreds of ranks or a fault at an exact place."""

    def __init__(self, network, ring):
        self.name, self.network, self.ring, self.mail = str(len(network)), network, ring, []
        network[self.name] = self

    def metadata(self):
        return b""

    def connect(self, peer, metadata):
        pass

    def disconnect(self, peer):
        pass

    def notify(self, peer, notification):
        self.network[peer].mail.append((self.name, notification))

    def write(self, peer, offset, peer_offset, size, notification):
        self.network[peer].ring[peer_offset : peer_offset + size] = self.ring[offset : offset + size]
        self.notify(peer, notification)
        return self

    def done(self):
        return True

    def close(self):
        pass

    def notifications(self):
        mail, self.mail = self.mail, []
        return mail


class Side:
    def __init__(self, layout, block_size, tokens, open_transport, model):
        self.layout, self.block_size = layout, block_size
        blocks = -(-tokens // block_size)
        self.blocks = array("i", random.Random(block_size).sample(range(1, blocks + 3), blocks))
        self.caches = [KVTensor.allocate(layout, (blocks + 3) * block_size, "cpu") for _ in range(layout.tp)]
        for cache in self.caches:
            cache.values.view(torch.uint8).zero_()
        self.ranks = [
            Connector(model, [layout], [cache], rank, [block_size], open_transport)
            for rank, cache in enumerate(self.caches)
        ]

    def slots(self, start, end):
        return slots_of(torch.tensor(self.blocks), self.block_size, start, end)

    def part(self, whole, rank):
        heads = self.layout.heads_of(rank)
        return whole[slice(None), slice(None), slice(heads.start, heads.stop)]


class Pair:
    def __init__(
        self, source=LAYOUT, target=LAYOUT, tokens=100, block_sizes=(16, 16), transport=None, target_model="model"
    ):
        self.network, self.tokens, self.events = {}, tokens, defaultdict(list)
        transport = transport or partial(MemoryTransport, self.network)
        self.source = Side(source, block_sizes[0], tokens, transport, "model")
        self.target = Side(target, block_sizes[1], tokens, transport, target_model)
        self.ranks = self.source.ranks + self.target.ranks
        numbers = torch.randn(source.layers, source.parts, source.heads, tokens, source.dim)
        self.kv = KVTensor.quantize(numbers, TORCH_DTYPES[source.dtype])
        for rank, cache in enumerate(self.source.caches):
            cache.write(self.source.slots(0, tokens), self.source.part(self.kv, rank))
        self.link()

    def link(self):
        for side, other in ((self.target, self.source), (self.source, self.target)):
            for rank in side.ranks:
                rank.apply(Link("peer", tuple(each.metadata for each in other.ranks), side is self.source))
        self.wait_for(LinkReady, len(self.ranks))

    def poll(self, rounds=20):
        for rank in self.ranks * rounds:
            for event in rank.poll():
                self.events[type(event)].append(event)

    def wait_for(self, kind, count=1):
        eventually(lambda: self.poll() or len(self.events[kind]) >= count)
        return self.events[kind]

    def open(self, start=0, handoff=1):
        for rank in self.target.ranks:
            rank.apply(Receive(handoff, "peer", (self.target.blocks.tobytes(),), (start,), (self.tokens,)))
        for rank in self.source.ranks:
            rank.apply(Send(handoff, "peer", (self.source.blocks.tobytes(),), (self.tokens,)))
            rank.apply(SendFrom(handoff, (start,)))

    def compute(self, tokens=None, layers=None, handoff=1):
        for layer in layers or range(1, self.source.layout.layers + 1):
            for rank in self.source.ranks:
                rank.sender.on_layers_launched(handoff, [tokens or self.tokens], [layer])

    def assert_arrived(self, start=0):
        self.wait_for(TransferDone, len(self.ranks))
        for rank, cache in enumerate(self.target.caches):
            got = cache.read(self.target.slots(start, self.tokens))
            sent = self.target.part(self.kv, rank).read(torch.arange(start, self.tokens))
            assert torch.equal(got.values.view(torch.uint8), sent.values.view(torch.uint8))
            assert got.scales is None or torch.equal(got.scales, sent.scales)
            assert cache.values.view(torch.uint8).count_nonzero() == got.values.view(torch.uint8).count_nonzero()
        assert not any(rank.paths.slots_in_use or rank.busy for rank in self.ranks)


@pytest.fixture(scope="module", autouse=True)
def small_frames():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(staging.FRAME_BYTES, "cpu", 1 << 14)
        patch.setitem(staging.FRAME_BYTES, "host", 1 << 13)
        yield


class Clock:
    """Stands in for the `time` module, so that rates and deadlines do not depend on the machine."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        self.now += 1e-6  # a write that took no time would have no rate
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (flow_control, probe, receiver):
        monkeypatch.setattr(module, "time", clock)
    return clock


@settings(max_examples=40)
@given(layout_pairs(list(TORCH_DTYPES)), st.tuples(st.integers(1, 50), st.integers(1, 50)), st.data())
def test_resharding_is_exact_for_any_layouts_blocks_chunks_and_cached_prefix(layouts, block_sizes, data):
    tokens = data.draw(st.integers(1, 120))
    start, ends = data.draw(st.integers(0, tokens - 1)), data.draw(st.sets(st.integers(1, tokens), max_size=3))
    pair = Pair(*layouts, tokens, block_sizes)
    pair.open(start)
    for end in sorted(ends | {tokens}):
        pair.compute(end)
    pair.assert_arrived(start)


def test_real_nixl_moves_kv_byte_for_byte():
    pair = Pair(replace(LAYOUT, tp=2), LAYOUT, block_sizes=(16, 48), transport=NixlTransport)
    assert max(event.bytes_per_second or 0 for event in pair.events[LinkReady]) > 0
    pair.open()
    pair.compute()
    pair.assert_arrived()


def is_host_ring(ring):
    return len(ring) < staging.NUM_SLOTS["cpu"] * staging.FRAME_BYTES["cpu"]


@pytest.fixture
def throttled(monkeypatch, clock):
    """throttled(transport, ...) makes a write take as long as `direct()` or `host()` says, by the ring it leaves."""
    monkeypatch.setitem(probe.SLOW_BYTES_PER_SECOND, "cpu", 1e6)  # a frame in 16 ms
    monkeypatch.setattr(probe, "PROBE_MEBIBYTES", (2, 2, 2))

    def wrap(open_transport=None, direct=lambda: 0.03, host=lambda: 0):
        open_transport = open_transport or partial(MemoryTransport, {})

        def open_throttled(ring):
            transport = open_transport(ring)
            write, seconds = transport.write, host if is_host_ring(ring) else direct
            transport.write = lambda *arguments: clock.sleep(seconds()) or write(*arguments)
            return transport

        return open_throttled

    return wrap


def paths_taken(pair):
    return {event.path for event in pair.events[LinkReady] if event.bytes_per_second}


@pytest.mark.parametrize("transport", [None, NixlTransport])
def test_a_slow_link_is_staged_in_host_memory(throttled, transport):
    direct_writes = []
    slow = throttled(transport, direct=lambda: direct_writes.append(1) or 0.03)
    pair = Pair(LAYOUT, replace(LAYOUT, tp=2), block_sizes=(16, 48), transport=slow)
    assert paths_taken(pair) == {"host"}
    direct_writes.clear()
    pair.open()
    pair.compute()
    pair.assert_arrived()
    assert not direct_writes


def test_a_fast_link_takes_no_host_memory_even_if_it_stalls_at_first(throttled):
    network, stalls = {}, [0.03] * 3
    pair = Pair(transport=throttled(partial(MemoryTransport, network), direct=lambda: stalls.pop() if stalls else 0))
    assert paths_taken(pair) == {"direct"} and not any(is_host_ring(each.ring) for each in network.values())


@pytest.mark.parametrize("problem", ["slower", "sender", "receiver", "silence"])
def test_a_slow_link_stays_direct_if_host_memory_is_no_help(throttled, clock, problem):
    network = {}

    def open_transport(ring):
        if len(network) == {"sender": 2, "receiver": 3}.get(problem):  # after the two direct rings
            raise MemoryError("cannot pin")
        transport = MemoryTransport(network, ring)
        if problem == "silence":
            send = transport.notify
            transport.notify = lambda peer, notification: (
                clock.sleep(TIMEOUT) if b"HostPathOpened" in notification else send(peer, notification)
            )
        return transport

    slow = throttled(open_transport, host=lambda: 0.11 * (problem == "slower"))
    pair = Pair(tokens=4, transport=slow)
    assert paths_taken(pair) == {"direct"}
    pair.open()
    pair.compute()
    pair.assert_arrived()


def test_the_host_path_checks_its_frames_and_is_reused_after_an_unlink(throttled):
    network = {}
    pair = Pair(transport=throttled(partial(MemoryTransport, network)))
    pair.open()
    pair.compute()
    pair.poll(1)
    network["2"].ring ^= 1  # the sender's host ring, with frames packed and not yet written
    assert "checksum" in pair.wait_for(TransferFailed)[0].reason
    for rank in pair.ranks:
        rank.apply(Unlink("peer"))
    pair.poll()
    assert not any(rank.paths.slots_in_use or rank.paths.connections_to("peer") for rank in pair.ranks)
    pair.events.clear()
    pair.link()
    assert paths_taken(pair) == {"host"} and len(network) == 4
    pair.open(handoff=2)
    pair.compute(handoff=2)
    pair.assert_arrived()


def test_early_layers_arrive_while_later_ones_are_still_to_be_computed():
    pair = Pair()
    pair.open()
    pair.compute(layers=range(1, 8))
    pair.poll(100)
    assert [bool(layer.any()) for layer in pair.target.caches[0].values] == [True] * 7 + [False]
    assert not pair.events[TransferDone]


def test_a_frame_still_being_computed_takes_one_slot_of_the_sender_and_none_of_the_receiver(clock):
    pair, device = Pair(), SimpleNamespace(query=lambda: False)
    pair.source.ranks[0]._codec.record_event = lambda: device
    pair.open()
    pair.compute()
    for _ in range(2):  # no deadline runs meanwhile
        pair.poll()
        assert [rank.paths.slots_in_use for rank in pair.ranks] == [1, 0] and not pair.events[TransferFailed]
        clock.sleep(2 * TIMEOUT)
    device.query = lambda: True
    pair.assert_arrived()


@pytest.mark.parametrize("change", [{"model": "a fine-tune"}, {"layers": 7}, {"dim": 32}])
def test_peers_with_other_models_do_not_link(change):
    pair = Pair(target_model=change["model"]) if "model" in change else Pair(LAYOUT, replace(LAYOUT, **change))
    errors = [event.error for event in pair.events[LinkReady]]
    assert len(errors) == 2 and all(next(iter(change)) in error for error in errors)


@pytest.mark.parametrize("lost", [b"Offer", b"Credit", b"Written"])
def test_a_lost_notification_ends_at_a_deadline(clock, lost):
    pair = Pair()
    for transport in pair.network.values():
        transport.notify = lambda peer, notification, send=transport.notify: (
            lost in notification or send(peer, notification)
        )
    pair.open()
    pair.compute()
    pair.target.ranks[0].apply(StartDeadline(1))
    pair.poll()
    assert not pair.events[TransferFailed]
    clock.sleep(TIMEOUT)
    assert f"{TIMEOUT:g} s" in pair.wait_for(TransferFailed)[0].reason

    def is_idle_after_another_deadline():
        clock.sleep(TIMEOUT)
        pair.poll()
        return not any(rank.paths.slots_in_use or rank.busy for rank in pair.ranks)

    eventually(is_idle_after_another_deadline)


def test_other_traffic_does_not_keep_a_lost_frame_alive(clock):
    pair, sender = Pair(), "0"
    send, lose, handoffs = pair.network[sender].notify, [b"Written"], itertools.count(1)
    pair.network[sender].notify = lambda peer, notification: (
        lose.pop() if lose and lose[0] in notification else send(peer, notification)
    )

    def traffic_until_a_failure():
        clock.sleep(TIMEOUT / 10)
        pair.open(handoff=(handoff := next(handoffs)))
        pair.compute(handoff=handoff)
        pair.poll()
        return pair.events[TransferFailed]

    assert [event.id for event in eventually(traffic_until_a_failure)] == [1]


def test_frames_that_land_after_an_abort_touch_no_block():
    pair = Pair()
    pair.open()
    pair.compute()
    pair.poll(1)  # offered, and slots are lent
    assert pair.target.ranks[0].paths.slots_in_use
    for rank in pair.ranks * 2:
        rank.apply(Release(1))
    pair.poll()
    assert not pair.target.caches[0].values.any() and not any(rank.paths.slots_in_use for rank in pair.ranks)
    pair.open(handoff=2)
    pair.compute(handoff=2)
    pair.assert_arrived()


def test_unlinking_a_dead_peer_fails_its_handoffs_and_frees_its_slots():
    pair = Pair()
    pair.open()
    pair.compute()
    pair.poll(1)
    for rank in pair.ranks:
        rank.apply(Unlink("peer"))
    assert len(pair.wait_for(TransferFailed, 2)) == 2 and not any(rank.paths.slots_in_use for rank in pair.ranks)
