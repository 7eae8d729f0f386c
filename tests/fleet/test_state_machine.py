"""Any order of events: no offer is granted twice, and no request is lost or passed over."""

import itertools
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from tunefleet.core.binary import ProtocolError
from tunefleet.fleet.tracker import state, views
from tunefleet.fleet.tracker.records import Answer, Drop, Health, Peer, Revoke, Stage, Summon
from tunefleet.fleet.tracker.state import Tracker
from tunefleet.net.protocol.fleet import Beat, Drain, Enrolment
from tunefleet.net.protocol.tracker import Grant, Put

KEYS = st.sampled_from(["a", "a", "a", "b"])
HOSTS = st.sampled_from(["10.0.0.1", "10.0.0.1", "10.0.0.2"])
PICK = st.integers(0, 1000)


def new_tracker(**options):
    numbers = itertools.count()
    return Tracker(lambda: f"secret{next(numbers)}", **options)


def pick(items, number):
    return list(items)[number % len(items)] if items else None


class DevicePool(RuleBasedStateMachine):
    evict_idle_s = None

    def __init__(self):
        super().__init__()
        self.tracker, self.now, self.numbers = (
            new_tracker(evict_idle_s=self.evict_idle_s),
            0.0,
            itertools.count(),
        )
        self.waiting = {}  # client: (key, rank), as the clients themselves know it
        self.ours, self.stock = {}, {}
        self.tickets, self.matchkeys, self.sessions = [], [], []
        self.offered, self.granted = set(), Counter()

    def settle(self):
        for instruction in self.tracker.take_instructions():
            match instruction:
                case Answer(peer, where):
                    del self.waiting[peer]
                    self.granted[where] += 1
                    if isinstance(where, Grant):
                        assert where.matchkey in self.offered
                    else:
                        self.matchkeys.append(where)
                case Summon(peer, ticket):
                    assert peer in self.ours
                    assert not any(device.is_drained for device in peer.devices.values())
                    self.tickets.append(ticket)
                case Drop(peer):
                    del self.ours[peer]
                    self.tracker.disconnect(peer, self.now)

    @rule(key=KEYS, host=HOSTS, priority=st.integers(0, 2))
    def request(self, key, host, priority):
        self.waiting[peer := Peer(host)] = (key, (priority, -next(self.numbers)))
        self.tracker.request(peer, key, priority, self.now)

    @rule(key=KEYS, name=st.sampled_from("xyz"))
    def enrol(self, key, name):
        self.ours[peer := Peer("10.0.1.1")] = key
        self.tracker.enrol(peer, Enrolment(key, name, 9090), self.now)

    @rule(key=KEYS, which=st.none() | PICK)
    def offer(self, key, which):
        peer = (which is not None and pick(self.stock, which)) or Peer(
            "10.0.1.2", heard_at=self.now
        )
        key = self.stock.setdefault(peer, key)
        self.offered.add(matchkey := f"{key}:{next(self.numbers)}")
        self.tracker.offer(peer, Put(key, 9090, matchkey, None), self.now)

    @rule(which=PICK)
    def poll(self, which):
        if peer := pick(self.stock, which):
            taken = {where.matchkey for where in self.granted if isinstance(where, Grant)}
            assert not taken.intersection(self.tracker.poll(peer, self.now))

    @rule(which=PICK, lendable=st.booleans(), direct=st.sampled_from([None, None, "10.0.0.9"]))
    def beat(self, which, lendable, direct):
        if peer := pick(self.ours, which):
            self.tracker.beat(peer, Beat(direct, lendable), self.now)

    @rule(which=PICK, drained=st.booleans(), evicts=st.booleans())
    def drain(self, which, drained, evicts):
        if device := pick(list(self.tracker.registry), which):
            self.tracker.drain(Drain(device.name, drained, drained and evicts), self.now)

    @rule(which=PICK)
    def leave(self, which):
        if peer := pick([*self.waiting, *self.ours, *self.stock], which):
            for group in (self.waiting, self.ours, self.stock):
                group.pop(peer, None)
            self.tracker.disconnect(peer, self.now)

    @rule(which=st.just(-1) | PICK)
    def acknowledge(self, which):
        if ticket := pick(self.tickets, which):
            assert self.tracker.redeem(ticket, False, self.now) is None
            self.tracker.acknowledge(ticket, False, self.now)
            assert self.tracker.acknowledge(ticket, False, self.now) is None

    @rule(which=st.just(-1) | PICK)
    def redeem(self, which):
        if (matchkey := pick(self.matchkeys, which)) and (
            lease := self.tracker.redeem(matchkey, False, self.now)
        ):
            assert lease not in self.sessions
            self.sessions.append(lease)
            self.tracker.set_idle(lease, True, self.now)
            if lease.offer:
                self.granted[lease.offer] += 1

    @rule(which=PICK)
    def finish(self, which):
        if lease := pick(self.sessions, which):
            self.tracker.finish(lease, self.now)

    @rule(seconds=st.sampled_from([0.2, 1, 3, 6, 20]))
    def wait(self, seconds):
        self.now += seconds
        self.tracker.tick(self.now)

    @invariant()
    def holds(self):
        self.settle()
        assert set(self.granted.values()) <= {1}
        queues = views.summary(self.tracker).queue_info
        wanted = Counter(key for key, _ in self.waiting.values())
        assert {key: queue.pending for key, queue in queues.items() if queue.pending} == wanted
        for key, pool in self.tracker.pools.items():
            assert not (pool.waiting and queues[key].free)
            queued = [
                p
                for p, (k, _) in self.waiting.items()
                if k == key and not next(iter(p.requests)).lease
            ]
            first = max(queued, key=lambda peer: self.waiting[peer][1], default=None)
            assert (pool.waiting.first().peer if pool.waiting else None) is first
        for device in self.tracker.registry:
            if device.ours:
                assert len(device.leases) <= 2
                assert len({lease.request.peer.host for lease in device.leases}) <= 1
        views.status(self.tracker, self.now)

    def teardown(self):
        for device in self.tracker.registry:
            self.tracker.drain(Drain(device.name, drained=False), self.now)
        self.settle()
        for lease in self.sessions:
            self.tracker.finish(lease, self.now)
        for peer in [*self.waiting, *self.ours, *self.stock]:
            self.tracker.disconnect(peer, self.now)
        self.tracker.tick(self.now + 10**6)
        assert not (
            self.tracker.pools or list(self.tracker.registry) or self.tracker._unused_secrets
        )


class EvictingFleet(DevicePool):
    evict_idle_s = 2


TestFleet, TestEvictingFleet = DevicePool.TestCase, EvictingFleet.TestCase
TestFleet.settings = TestEvictingFleet.settings = settings(max_examples=150, stateful_step_count=60)


def instructions(tracker, kind):
    return [each for each in tracker.take_instructions() if isinstance(each, kind)]


def enrolled(tracker, name):
    tracker.enrol(peer := Peer("10.0.1.1"), Enrolment("a", name, 9090), 0)
    return peer


def holding(tracker, host):
    tracker.request(Peer(host), "a", 1, 0)
    tracker.acknowledge(instructions(tracker, Summon)[0].ticket, False, 0)
    return tracker.redeem(instructions(tracker, Answer)[0].where, False, 0)


def test_an_unacknowledged_grant_goes_to_another_device():
    tracker = new_tracker()
    frozen, awake = enrolled(tracker, "frozen"), enrolled(tracker, "awake")
    tracker.request(Peer("c"), "a", 1, 0)
    (first,) = instructions(tracker, Summon | Answer)
    tracker.tick(2.9)
    assert not instructions(tracker, Summon | Answer)
    tracker.tick(3)
    assert (first.peer, instructions(tracker, Summon)[0].peer) == (frozen, awake)
    assert tracker.acknowledge(first.ticket, False, 3) is None
    assert frozen.devices["a"].health == Health.UNRESPONSIVE


def test_a_matchkey_expires():
    tracker = new_tracker()
    server = enrolled(tracker, "x")
    tracker.request(Peer("c"), "a", 1, 0)
    tracker.acknowledge(instructions(tracker, Summon)[0].ticket, False, 0)
    (answer,) = instructions(tracker, Answer)
    tracker.beat(server, Beat(), 5)
    tracker.tick(5)
    assert tracker.redeem(answer.where, False, 5) is None
    assert server.devices["a"].is_free


def test_only_the_holders_host_borrows_and_only_one_at_a_time():
    tracker = new_tracker()
    server = enrolled(tracker, "x")
    holding(tracker, "mine")
    for host, priority in [("other", 9), ("mine", 1), ("mine", 1)]:
        tracker.request(Peer(host), "a", priority, 1)
    assert not instructions(tracker, Summon)
    for _ in range(2):
        tracker.beat(server, Beat(lendable=True), 2)
    assert [(s.client, s.borrows) for s in instructions(tracker, Summon)] == [("mine", True)]


def test_a_stock_server_is_judged_only_by_a_rhythm_that_it_has_shown():
    tracker, polling, silent = new_tracker(), Peer("p"), Peer("s")
    for peer in (polling, silent):
        tracker.offer(peer, Put("a", 1, f"a:{peer.host}", None), 0)
    tracker.poll(polling, 2)
    tracker.tick(7)
    tracker.request(Peer("c"), "a", 1, 7)
    tracker.request(Peer("c"), "a", 1, 7)
    assert [answer.where.host for answer in instructions(tracker, Answer)] == ["s"]
    tracker.poll(polling, 8)
    assert [answer.where.host for answer in instructions(tracker, Answer)] == ["p"]
    tracker.tick(10_000)  # silence during an RPC session proves nothing
    assert polling.devices["a"].health == Health.RESPONSIVE


def test_only_an_idle_holder_that_blocks_someone_is_evicted():
    tracker, leases = new_tracker(evict_idle_s=5), []
    for port in range(3):
        tracker.offer(Peer("s"), Put("a", port, f"a:{port}", None), 0)
        tracker.request(Peer("c"), "a", 1, 0)
        leases.append(tracker.redeem(instructions(tracker, Answer)[0].where, False, 0))
    tracker.set_idle(leases[1], True, 2)
    tracker.set_idle(leases[2], True, 1)
    tracker.tick(50)
    assert not instructions(tracker, Revoke)
    tracker.request(Peer("c"), "a", 1, 50)
    tracker.tick(51)
    tracker.tick(52)
    assert [revoke.lease for revoke in instructions(tracker, Revoke)] == [leases[2]]
    assert leases[0].stage == Stage.ACTIVE


def test_one_host_cannot_fill_the_queue(monkeypatch):
    monkeypatch.setattr(state, "MAX_REQUESTS_PER_HOST", 2)
    tracker, greedy = new_tracker(), Peer("greedy")
    for _ in range(2):
        tracker.request(greedy, "a", 1, 0)
    with pytest.raises(ProtocolError, match="2 requests wait for this address"):
        tracker.request(greedy, "a", 1, 0)
    tracker.request(Peer("other"), "a", 1, 0)
    tracker.disconnect(greedy, 0)
    assert views.summary(tracker).queue_info["a"].pending == 1
