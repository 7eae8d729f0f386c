"""What the tracker records is true, and blames only those at fault."""

import itertools
import signal
import time

import pytest
from support.fleet import RawPeer, enrol, start_server, status, wait_for_log

from tunefleet.fleet.tracker.records import Answer, Note, Peer, Summon
from tunefleet.fleet.tracker.state import Tracker
from tunefleet.net.protocol.fleet import Beat, Drain, Enrolment


class Lab:
    """A tracker's state, with one of our servers."""

    def __init__(self):
        self.tracker = Tracker(map(str, itertools.count()).__next__)
        self.server = self.enrol("pi")
        self.events()

    def enrol(self, key, now=0):
        self.tracker.enrol(peer := Peer("board", heard_at=now), Enrolment(key, "x", 9090), now)
        return peer

    def take(self, kind):
        return [each for each in self.tracker.take_instructions() if isinstance(each, kind)]

    def events(self):
        return [note.text for note in self.take(Note)]

    def hold(self):
        self.tracker.request(Peer("client"), "pi", 1, 0)
        self.tracker.acknowledge(self.take(Summon)[0].ticket, False, 0)
        return self.tracker.redeem(self.take(Answer)[0].where, False, 0)

    def drain(self, drained=True, evicts=False):
        self.tracker.drain(Drain("x", drained, evicts), 0)
        return self.events()

    @property
    def fault(self):
        (device,) = self.tracker.registry
        return device.last_fault and device.last_fault[0]


def test_a_device_is_drained_only_once_its_holder_has_finished():
    lab = Lab()
    lease = lab.hold()
    assert lab.drain(False) == []
    assert lab.drain() == ["x is draining: its holder may finish"]
    assert lab.drain() == []
    lab.tracker.finish(lease, 1)
    assert lab.events() == ["x is drained"]
    assert lab.drain(False) == ["x is undrained"]
    assert lab.drain() == ["x is drained"]


def test_cutting_a_client_off_is_an_event():
    lab = Lab()
    lease = lab.hold()
    events = lab.drain(evicts=True)
    lab.tracker.finish(lease, 1)
    assert events + lab.events() == ["Cut client off from x, to drain it", "x is drained"]


@pytest.mark.parametrize("ends_at", [5, None])
def test_a_hung_server_keeps_its_cause(ends_at):
    """Whether it is killed first, or the tracker gives it up."""
    lab = Lab()
    lab.tracker.tick(4)
    if ends_at:
        lab.tracker.disconnect(lab.server, ends_at)
    lab.tracker.tick(20)
    lab.tracker.disconnect(lab.server, 20)
    assert "heartbeat" in lab.fault


@pytest.mark.parametrize("is_seen_to_go", [True, False])
def test_a_server_that_returns_under_another_key_is_one_device(is_seen_to_go):
    lab = Lab()
    if is_seen_to_go:
        lab.tracker.disconnect(lab.server, 1)
    lab.enrol("pi4", 2)
    lab.tracker.disconnect(lab.server, 3)
    assert [(each.key, each.is_free) for each in lab.tracker.registry] == [("pi4", True)]


def test_a_stall_excuses_only_its_own_length():
    lab = Lab()
    lab.tracker.beat(lab.server, Beat(), 1)
    lab.tracker.excuse_stall(30, 32)
    lab.tracker.tick(32)
    assert (lab.fault, lab.events()) == (None, ["The tracker stood still for 30 s"])
    lab.tracker.tick(35)
    assert "heartbeat" in lab.fault


@pytest.mark.slow
def test_a_pause_of_the_tracker_is_nobodys_fault(processes, tracker):
    for number in range(5):
        enrol(tracker, "pi", f"pi{number}").keep_beating()
    tracker.send_signal(signal.SIGSTOP)
    time.sleep(5)
    tracker.send_signal(signal.SIGCONT)
    wait_for_log(tracker, "The tracker stood still for")
    shown = [(each["state"], each["last_fault"]) for each in status(tracker)["devices"]]
    assert shown == [("free", None)] * 5


@pytest.mark.slow
def test_the_summary_has_each_servers_custom_address(processes, tracker):
    ours = start_server(processes, tracker, "--custom-addr", "ours.example")
    stock = RawPeer(tracker.port)
    stock.ask(5, {"key": "server:old", "addr": [None, 9091]})
    stock.ask(3, "old", [9091, "old:0.5"], "stock.example")
    listed = [each["addr"] for each in RawPeer(tracker.port).ask(6)[1]["server_info"]]
    assert listed == [["ours.example", ours.port], ["stock.example", 9091]]
