"""Each kind of stock peer, in the bytes that it sends."""

import json
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import virtual_time
from support.fleet import TRACKER_MAGIC, RawPeer, start_tracker, status, wait_for_log
from support.processes import tunefleet, wait_until

INFO = '[5, {"key": "server:KEY"}]'
# For each: what it sends on connecting, and the address that a client must then be given.
DIALECTS = {
    "python v0.6": ([INFO, '[3, "KEY", [9091, "KEY:8.1e-05"], null]'], "127.0.0.1"),
    "python v0.27": (
        ['[5, {"key": "server:KEY", "addr": [null, 9091]}]', '[3, "KEY", [9091, "KEY:0.5"], null]'],
        "127.0.0.1",
    ),
    "vta with a custom address": (
        [
            '[5, {"key": "server:KEY", "addr": ["pynq", 9091]}]',
            '[3, "KEY", [9091, "KEY:0.5"], "pynq"]',
        ],
        "pynq",
    ),
    "c++ v0.7 with a bare address": (
        [INFO, '[3, "KEY", [9091, "KEY:0.123456"], 192.168.1.5]'],
        "192.168.1.5",
    ),
    "c++ v0.7 with a bare name": (
        [INFO, '[3, "KEY", [9091, "KEY:0.123456"], my-board.lab]'],
        "my-board.lab",
    ),
    "c++ v0.15": (
        [
            '[5, {"key": "server:KEY", "addr": [null, "9091"]}]',
            '[3, "KEY", [9091, "KEY:0.123456"], null]',
        ],
        "127.0.0.1",
    ),
    "android": (
        [
            '[5, {"key": "server:KEY", "addr": [null, "9091"]}]',
            '[3, "KEY", [9091, "KEY:1.0E-4"], null]',
        ],
        "127.0.0.1",
    ),
    "ios, which gives the tracker's port": (
        [
            '[5, {"key": "server:KEY", "addr": [null, "9190"]}]',
            '[3, "KEY", [9091, "KEY:0.123456"], null]',
        ],
        "127.0.0.1",
    ),
    "no custom address at all": ([INFO, '[3, "KEY", [9091, "KEY:0.5"]]'], "127.0.0.1"),
}


@pytest.fixture(scope="module")
def shared(shared_processes):
    started = start_tracker(shared_processes)
    yield started
    assert "Traceback" not in started.log.read_text()


@pytest.mark.parametrize("key", ["pi", "", "caf\N{LATIN SMALL LETTER E WITH ACUTE}/1"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_servers_register_and_are_granted(shared, dialect, key):
    messages, host = DIALECTS[dialect]
    server, client = RawPeer(shared.port), RawPeer(shared.port)
    for message in messages:
        assert server.say(message.replace("KEY", key)) == b"0"
    matchkey = key + messages[1].partition('"KEY:')[2].join([":", ""]).partition('"')[0]
    assert server.say("[7]") == f'["{matchkey}"]'.encode()
    (info,) = client.ask(6)[1]["server_info"]
    assert (info["key"], type(info["addr"][0]), info["addr"][1]) == (f"server:{key}", str, 9091)

    assert client.ask(4, key, "", 1) == [0, [host, 9091, matchkey]]
    assert server.say("[7]") == b"[]"
    server.close()
    wait_until(lambda: not client.ask(6)[1]["server_info"], "the server to go")


def test_proxy(tracker):
    proxy, client = RawPeer(tracker.port), RawPeer(tracker.port)
    for key, number in [("ios", 1), ("ios", 2), ("web", 3)]:
        assert proxy.ask(3, key, [9090, f"{key}:0.{number}"], None) == 0
    assert proxy.ask(5, {"key": "server:proxy[ios,web]", "addr": [None, 9090]}) == 0
    assert client.queue("ios")["free"] == 2
    assert [client.ask(4, "ios", "", 1)[1][2] for _ in range(2)] == ["ios:0.1", "ios:0.2"]
    assert proxy.ask(7) == ["web:0.3"]

    for renewed in ("ios{'ios:0.1', 'web:0.3'}0.4", "ios{'ios:0.1'}0.5"):
        assert proxy.ask(3, renewed.rpartition(":")[0], [9090, renewed], None) == 0
    assert client.ask(4, "ios", "", 1)[1][2] == "ios{'ios:0.1'}0.5"
    proxy.close()
    wait_until(lambda: client.queue("web")["free"] == 0, "its offers to be withdrawn")


def test_android_keeps_its_record_across_reconnections(tracker):
    client = RawPeer(tracker.port)
    for port in (5001, 5002, 5001):
        phone = RawPeer(tracker.port)
        phone.say(f'[5, {{"key": "server:phone", "addr": [null, "{port}"]}}]')
        for _ in range(2):  # it offers the same matchkey again if nobody came
            for _ in range(2):
                phone.say(f'[3, "phone", [{port}, "phone:0.{port}"], null]')
            assert client.queue("phone")["free"] == 1
            assert client.ask(4, "phone", "", 1)[1][1] == port
        phone.close()
        wait_until(lambda: not client.ask(6)[1]["server_info"], "the phone to go")
    (device,) = status(tracker)["devices"]
    assert (device["grants"], device["state"], device["last_fault"]) == (6, "offline", None)


def test_priority_then_arrival(shared):
    server, clients = RawPeer(shared.port), [RawPeer(shared.port) for _ in range(4)]
    for count, (client, priority) in enumerate(zip(clients, (1, 5, 1, 5), strict=True), 1):
        client.send([4, "ranked", "", priority])
        wait_until(lambda n=count: server.queue("ranked")["pending"] == n, "the request")
    for number in range(4):
        server.ask(3, "ranked", [1, f"ranked:{number}"], None)
    assert [json.loads(client.reply())[1][2][-1] for client in clients] == list("2031")


def test_ping_and_stop(shared):
    peer = RawPeer(shared.port)
    assert (peer.say("[1]"), peer.say('[2, "tracker:0.5"]'), peer.say("[1]")) == (b"0", b"-1", b"0")


def test_abandoned_requests_are_forgotten(shared):
    watcher, clients = RawPeer(shared.port), [RawPeer(shared.port) for _ in range(18)]
    for client in clients:
        client.send([4, "wanted", "", 1])
    wait_until(lambda: watcher.queue("wanted")["pending"] == 18, "the requests")
    for client in clients:
        client.close()
    wait_until(lambda: watcher.queue("wanted")["pending"] == 0, "them to go", 5)
    watcher.ask(3, "wanted", [1, "wanted:1"], None)
    assert watcher.queue("wanted")["free"] == 1


@pytest.mark.parametrize("cut", [1, 2, 6, 11])
def test_a_handshake_in_pieces_or_joined_to_a_message(shared, cut):
    peer, data = RawPeer(shared.port, hello=False), TRACKER_MAGIC + struct.pack("<i", 3) + b"[1]"
    peer.socket.sendall(data[:cut])
    time.sleep(0.05)
    peer.socket.sendall(data[cut:])
    assert (peer.read(4), peer.reply()) == (TRACKER_MAGIC, b"0")


def test_300_clients_at_once(shared):
    with ThreadPoolExecutor(300) as threads:
        peers = list(threads.map(RawPeer, [shared.port] * 300))
        assert list(threads.map(lambda peer: peer.ask(1), peers)) == [0] * 300


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (struct.pack("<i", 1 << 30), "the limit is 16384"),
        (struct.pack("<i", -1), "message of -1 bytes"),
        (struct.pack("<i", 4) + b"[99]", "not one of a tracker's"),
        (struct.pack("<i", 16000) + b"[" * 16000, "not one of a tracker's"),
        (struct.pack("<i", 314) + b'[4, "' + b"k" * 300 + b'", "", 1]', "length <= 256"),
    ],
)
def test_a_peer_that_breaks_a_limit_is_dropped_alone(tracker, data, words):
    bystander, offender = RawPeer(tracker.port), RawPeer(tracker.port)
    offender.socket.sendall(data)
    assert offender.is_dropped()
    wait_for_log(tracker, words)
    assert bystander.ask(1) == 0


@pytest.mark.slow
def test_a_silent_connection_is_dropped(processes):
    tracker = start_tracker(processes, program=virtual_time.COMMAND)
    silent = RawPeer(tracker.port, hello=False)
    virtual_time.wind_on(tracker, 5)
    assert silent.is_dropped()
    wait_for_log(tracker, "handshake took over 5 s")
    assert "Traceback" not in tracker.log.read_text()


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 70000)
    | st.sampled_from(["", "k", "server", "server:k", "nan"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["key", "addr", "name", "port", "type"]), inner)
    ),
    max_leaves=6,
)
MESSAGES = st.tuples(
    st.sampled_from([-1, 0, 1, 2, 3, 4, 5, 6, 7, 100, 101]), st.lists(VALUES, max_size=3)
)


@settings(max_examples=300)
@given(
    st.lists(MESSAGES.map(lambda parts: [parts[0], *parts[1]]) | st.binary(max_size=9), max_size=4)
)
def test_no_message_harms_the_tracker(shared, messages):
    peer, watcher = RawPeer(shared.port), RawPeer(shared.port)
    data = [json.dumps(each).encode() if isinstance(each, list) else each for each in messages]
    peer.socket.sendall(b"".join(struct.pack("<i", len(each)) + each for each in data))
    assert watcher.ask(6)[0] == watcher.ask(101)[0] == 0


def test_status_says_why_requests_wait(tracker):
    held, gone, holder = (RawPeer(tracker.port) for _ in range(3))
    held.ask(3, "jetson", [9090, "jetson:1"], None)
    gone.ask(3, "phone\x1b[2J", [5001, "phone:1"], None)
    gone.close()
    holder.ask(4, "jetson", "", 1)
    askers = [
        ("jetson", "127.0.0.1"),
        ("jetson", "127.0.0.2"),
        ("Jetsen", "127.0.0.1"),
        ("phone\x1b[2J", "127.0.0.1"),
    ]
    waiting = [RawPeer(tracker.port, source) for _, source in askers]
    for peer, (key, _) in zip(waiting, askers, strict=True):
        peer.send([4, key, "", 1])
        peer.ask(1)

    reasons = {(wait["key"], wait["client"]): wait["reason"] for wait in status(tracker)["waits"]}
    assert reasons[askers[0]] == "all held by the asker's own host"
    assert reasons[askers[1]] == "all held by 127.0.0.1"
    assert reasons[askers[2]] == "no such key; the nearest is 'jetson'"
    assert reasons[askers[3]].startswith("all offline since ")

    text = tunefleet("status", env={"TVM_TRACKER_PORT": str(tracker.port)}).stdout
    assert ["jetson", "1", "0", "2"] in [line.split() for line in text.splitlines()]
    assert "127.0.0.1:9090   server:jetson" in text
    assert "\x1b" not in text + tracker.log.read_text()
