"""What routers share, with all of them in this process."""

import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from disagg.router import limits
from disagg.router.admission import AdmissionControl
from disagg.router.backends.native_pool import NativePool
from disagg.router.errors import ApiError
from disagg.router.memory import Account, MemoryBudget
from disagg.router.metrics import Totals
from disagg.router.peers import Peers
from disagg.router.pool import Endpoint, InstanceInfo
from disagg.router.quarantine import Crash, WatchedAttempt
from disagg.router.shared import Mailbox, RouterTable, Topic
from disagg.router.tenants import Tenants
from disagg.settings import RouterSettings

ENGINE = Endpoint(InstanceInfo("decode-0", "decode", "ready", "one"), 0)


def row(table, index):
    return RouterTable(os.dup(table.descriptor), table.num_routers, index)


class Router:
    """All of a router but its sockets."""

    def __init__(self, table, index, keys=()):
        table = row(table, index)
        self.admission = AdmissionControl(4, Tenants(keys, "secret"), table)
        self.pool = NativePool(RouterSettings("m", 0, "secret"))
        self.quarantine = self.pool.quarantine
        self.metrics = Totals()
        self.peers = Peers(table, self.admission, self.pool, self.metrics)
        self.peers.exchange()

    def admits(self, key, num_choices):
        tenant = self.admission.tenants.authenticate({"X-Api-Key": key})
        try:
            self.admission.check_room(tenant, num_choices)
        except ApiError:
            return False
        self.admission.add_slots(tenant, num_choices)
        return True

    def attempt(self, digest, incarnation):
        return WatchedAttempt(self.quarantine, {incarnation}, self.quarantine.find(lambda: digest), resumes=False)

    def crash(self, digest, incarnation):
        with closing(self.attempt(digest, incarnation)) as attempt:
            attempt.start(None)
            return attempt.on_crash(Crash("decode-0", incarnation), lambda: digest)


@pytest.fixture
def table():
    return RouterTable.create(2)


def exchange(*routers):
    for router in (*routers, *routers, *routers):
        router.peers.exchange()


def test_only_its_owner_can_open_the_table(table):
    assert stat.S_IMODE(os.fstat(table.descriptor).st_mode) == 0o600


def test_a_mailbox_never_shows_half_a_message_or_an_older_one(table):
    writer, reader = (Mailbox(table, 1, Topic.TOTALS, list[int]) for _ in range(2))
    assert reader.read() is None
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(lambda: [writer.write([number] * (1 + number % 7 * 3000)) for number in range(500)])
        latest = 0
        while not writing.done():
            message = reader.read() or [0]
            assert len(set(message)) == 1 and message[0] >= latest
            latest = message[0]
            time.sleep(0)  # lets the writer have the GIL
    assert reader.read()[0] == 499


def test_the_queue_and_the_tenants_shares_count_all_routers(table):
    first, second = (Router(table, index, ["a", "b"]) for index in range(2))
    assert first.admits("a", 3) and second.admits("a", 1) and not second.admits("a", 1)
    assert first.admits("b", 1) and second.admits("b", 1) and not first.admits("b", 1)
    for router in (first, second):
        router.admission.configure(4, Tenants(["c", "b"], "secret"))
    assert not second.admits("b", 1) and second.admits("c", 1)
    table.clear(0)
    assert second.admits("b", 1) and not second.admits("b", 2)


def test_a_router_borrows_memory_until_another_needs_its_part(table, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 1000)
    first, second = (MemoryBudget(row(table, index)) for index in range(2))
    evicted = []
    Account(first, lambda: evicted.append("large")).set("body", 900)
    Account(second, lambda: evicted.append("small")).set("body", 400)
    assert not evicted
    second.make_room()
    first.make_room()
    assert evicted == ["large"]


def test_totals_survive_a_restart_and_an_engines_work_counts_once(table):
    first, second = Router(table, 0), Router(table, 1)
    for router in (first, second):
        router.metrics.count("requests", "200")
        router.metrics.histograms["request_seconds"].observe(1)
        router.pool.engine_totals.count(ENGINE, {"preemptions": 5})
        router.admits("", 1)
    exchange(first, second)
    assert second.peers.view().active_requests == 2
    table.clear(0)
    assert second.peers.view().active_requests == 1

    first = Router(table, 0)
    first.metrics.count("requests", "200")
    first.pool.engine_totals.count(ENGINE, {"preemptions": 7})
    first.pool.engine_totals.count(Endpoint(replace(ENGINE.instance, incarnation="two"), 0), {"preemptions": 1})
    for view in (first.peers.view(), second.peers.view()):
        assert view.metrics.series("requests") == {("200",): 3}
        assert view.metrics.histograms["request_seconds"].sum == 2
        assert view.engines.of("decode-0") == {"preemptions": 8}


def test_crashes_add_up_when_retries_go_to_different_routers_and_the_verdict_survives_both(table):
    first, second = Router(table, 0), Router(table, 1)
    second.crash(b"innocent", "one")
    for router, incarnation in ((first, "one"), (second, "two"), (first, "three")):
        exchange(first, second)
        suspect = router.crash(b"poison", incarnation)
        assert suspect.is_culprit == (incarnation == "three")
    exchange(first, second)
    for router in (second, Router(table, 0), Router(table, 1)):
        assert list(router.quarantine.suspects) == [b"poison"] and router.quarantine.suspects[b"poison"].is_culprit


def test_a_request_that_proves_harmless_is_cleared_in_every_router(table):
    first, second = Router(table, 0), Router(table, 1)
    first.crash(b"innocent", "one")
    exchange(first, second)
    second.attempt(b"innocent", "two").prove()
    first.crash(b"other", "two")  # so it publishes its stale record again
    exchange(first, second)
    assert list(first.quarantine.suspects) == list(second.quarantine.suspects) == [b"other"]


def test_an_isolated_attempt_waits_for_the_other_routers(table):
    first, second = Router(table, 0), Router(table, 1)
    for incarnation in ("one", "two"):
        first.crash(b"innocent", incarnation)
        second.crash(b"poison", incarnation)
    unproven = second.attempt(b"new", "three")
    unproven.start(None)
    earlier, later = first.attempt(b"innocent", "three"), second.attempt(b"poison", "three")
    assert earlier.must_wait  # the second router has not seen the reservation
    exchange(first, second)
    assert earlier.must_wait and later.must_wait

    unproven.prove()
    exchange(first, second)
    assert not earlier.must_wait and later.must_wait
    earlier.start(None)
    earlier.prove()
    exchange(first, second)
    assert first.quarantine.reserved == {"three"} and not later.must_wait
    later.start(None)
    unproven.close()
    table.clear(1)
    exchange(first)
    assert not first.quarantine.reserved
