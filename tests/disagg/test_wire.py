"""Whatever bytes arrive, a channel gives messages or a ConnectionError, and a connector goes on polling."""

import asyncio
import socket
from itertools import pairwise
from unittest.mock import patch

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disagg.prompt import Prompt
from disagg.protocol import Abort, AddRequest, EngineOutput, EngineRequest, Logprobs, SamplingParams, TokenOutput
from disagg.scheduler.plan import Chunk, NewSequence, StepPlan
from disagg.wire import MAX_PACKET_BYTES, Channel, Listener, connect
from kv_transfer.messages import ConnectorCommand, Credit, Frame, Offer, TransferDone, TransferFailed, Written
from kv_transfer.staging import FRAME_BYTES
from tests.kv_transfer.test_connector import Pair

IDS, FLOATS = st.integers(0, 2**63 - 1), st.floats(allow_nan=False)
PARAMS = st.builds(SamplingParams, IDS, FLOATS, seed=st.integers(0, 2**64 - 1), logprobs=st.none() | IDS)
LOGPROBS = st.builds(Logprobs, FLOATS, st.lists(st.tuples(IDS, FLOATS), max_size=3))
PROMPTS = st.builds(Prompt, st.binary(), st.text(), st.text())
CHUNKS = st.builds(Chunk, IDS, IDS, IDS, st.booleans(), st.tuples(st.binary()))
MESSAGES = {
    EngineRequest: st.builds(AddRequest, IDS, st.text(), PROMPTS, IDS, PARAMS) | st.builds(Abort, IDS),
    EngineOutput: st.builds(TokenOutput, IDS, IDS, logprobs=LOGPROBS) | st.builds(TransferFailed, IDS, st.text()),
    StepPlan | ConnectorCommand: st.builds(
        StepPlan, st.tuples(CHUNKS), st.tuples(st.builds(NewSequence, IDS, st.binary(), IDS, PARAMS))
    ),
}


def packet(messages):
    body = msgspec.msgpack.encode(messages)
    return len(body).to_bytes(4) + body


def receive_all(pieces, kind):
    """The packets that a channel makes of these bytes, and the error that ends them."""

    async def run():
        ours, theirs = socket.socketpair()
        channel, packets = Channel(await asyncio.open_connection(sock=ours), kind, "the peer"), []

        async def write():
            with theirs:
                for piece in pieces:
                    theirs.sendall(piece)
                    await asyncio.sleep(0)

        writer = asyncio.create_task(write())
        try:
            while True:
                packets.append(await channel.receive())
        except ConnectionError as error:
            return packets, str(error)
        finally:
            writer.cancel()
            channel.close()

    return asyncio.run(run())


@pytest.mark.parametrize("kind", MESSAGES, ids=["requests", "outputs", "plans"])
@settings(max_examples=40)
@given(data=st.data())
def test_packets_arrive_whole_however_the_bytes_are_cut(kind, data):
    packets = data.draw(st.lists(st.lists(MESSAGES[kind], max_size=3), max_size=3))
    stream = b"".join(map(packet, packets))
    cuts = sorted(data.draw(st.sets(st.integers(0, len(stream)), max_size=6)) | {0, len(stream)})
    assert receive_all([stream[a:b] for a, b in pairwise(cuts)], kind) == (
        packets,
        "the peer is gone",
    )


@pytest.mark.parametrize("kind", MESSAGES, ids=["requests", "outputs", "plans"])
@settings(max_examples=100)
@given(data=st.data())
def test_a_damaged_packet_gives_messages_or_a_connection_error(kind, data):
    first = data.draw(MESSAGES[kind])
    damaged = bytearray(packet([data.draw(MESSAGES[kind])]))
    start = data.draw(st.integers(0, len(damaged)))
    damaged[start : start + data.draw(st.integers(0, 4))] = data.draw(st.binary(max_size=4))
    packets, error = receive_all([packet([first]), damaged], kind)
    assert packets[0] == [first] and error.startswith("the peer")


def test_a_packet_past_the_limit_is_refused_before_it_is_read():
    assert "the limit is" in receive_all([(MAX_PACKET_BYTES + 1).to_bytes(4)], EngineRequest)[1]


@settings(max_examples=30)
@given(st.binary(min_size=48, max_size=80))
def test_a_wrong_handshake_is_hung_up_on_and_the_next_caller_is_heard(guess):
    async def run():
        listener = Listener("127.0.0.1", "secret")
        async with await listener.start():
            reader, writer = await asyncio.open_connection(*listener.address)
            writer.write(guess)
            assert len(await reader.read()) == 16  # the nonce, and then the end
            writer.close()
            _, writer = await connect(listener.address, "secret", "router")
            name, (_, accepted) = await listener.accept()
            writer.close()
            accepted.close()
            return name

    assert asyncio.run(run()) == "router"


SMALL = st.integers(-2, 120)
SPANS = st.tuples(SMALL, SMALL) | st.sampled_from([(0, 1), (0, 2), (0, 8), (0, 100)])
FRAMES = st.builds(Frame, st.just(1), st.integers(-1, 1), SPANS, SPANS, SPANS, st.sampled_from(["float32", "fp8", "?"]))
NOTIFICATIONS = st.builds(Offer, st.just(999), st.none() | FRAMES) | st.builds(Credit, SMALL, SMALL)


@patch("kv_transfer.flow_control.EARLY_SECONDS", 0)  # or an offer for an unknown hand-off would keep it busy
@settings(max_examples=100)
@given(st.lists(st.binary() | NOTIFICATIONS.map(msgspec.msgpack.encode), max_size=3), st.booleans())
def test_a_connector_survives_any_notification_and_never_takes_it_for_kv(notifications, to_sender):
    with patch.dict(FRAME_BYTES, cpu=1 << 16):  # at full size, the examples' staging rings would add up to 7 GiB
        pair = Pair()
    pair.open()
    source, target = ("1", "0") if to_sender else ("0", "1")
    for notification in [*notifications, msgspec.msgpack.encode(Written(999))]:
        pair.network[source].notify(target, notification)
        pair.poll(2)
    if not pair.events[TransferFailed]:
        assert not pair.target.caches[0].values.any()
        pair.compute()
        pair.wait_for(TransferDone, 2)
