"""Whatever a peer sends is decoded or refused."""

import itertools
import json
import struct
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunefleet.core.binary import ProtocolError, span
from tunefleet.net.protocol import rpc, tracker
from tunefleet.runtime.formats import runner

WORDS = st.lists(st.integers(0, 12).map(lambda n: struct.pack("<i", n)) | st.binary(max_size=4))
JSON = st.recursive(
    st.none() | st.integers(-1, 3) | st.sampled_from(["key", "server:a", "9"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["key", "free", "server_info", "queue_info"]), inner)
    ),
)


@given(WORDS.map(b"".join) | JSON.map(lambda value: json.dumps([0, value]).encode()))
def test_decoders_raise_only_their_own_errors(message):
    decoders = (
        runner.decode_reply,
        rpc.decode_return,
        partial(rpc.decode_return, generation=rpc.Generation.OLD),
        rpc.read_generation,
        rpc.decode_request,
        tracker.decode_grant,
        tracker.count_devices,
        tracker.decode_message,
        rpc.read_greeting,
    )
    for decode in decoders:
        try:
            decode(message)
        except (ProtocolError, rpc.RemoteError, rpc.OldServerError) as error:
            assert isinstance(error, rpc.OldServerError | rpc.RemoteError) or str(error)


def test_generations_are_told_apart():
    assert rpc.read_generation(struct.pack("<iii", rpc.Code.RETURN, 1, 0)) == rpc.Generation.NEW
    assert rpc.read_generation(struct.pack("<iii", rpc.Code.RETURN, 1, 4)) == rpc.Generation.OLD


@given(st.binary())
def test_bytes_come_back(data):
    packet = struct.pack("<iiiqi", rpc.Code.RETURN, 2, 1, 66, 9) + span(data)
    assert rpc.decode_return(packet) == data


def test_busy_servers_and_free_proxied_devices_count():
    summary = {
        "server_info": [{"key": "server:pi", "addr": ["a", "1"]}] * 2 + [{"key": "server:"}],
        "queue_info": {"pi": {"free": 1, "pending": 0}, "ios": {"free": 3}, "gone": {"free": 0}},
    }
    assert tracker.count_devices(json.dumps([0, summary]).encode()) == {"pi": 2, "": 1, "ios": 3}


@given(
    st.sampled_from([(0, rpc.Generation.NEW), (4, rpc.Generation.OLD)]),
    st.text(max_size=9),
    st.lists(st.binary(max_size=30), max_size=4),
    st.randoms(),
)
def test_packet_ends_are_found_however_the_bytes_arrive(first, key, bodies, chance):
    null = span(struct.pack("<iii", rpc.Code.RETURN, 1, first[0]))
    packets = [rpc.greeting(key), null, *map(span, bodies)]
    data, ends = b"".join(packets), set(itertools.accumulate(map(len, packets)))
    follower, fed = rpc.ReplyFollower(), 0
    while fed < len(data):
        follower.feed(piece := data[fed : fed + chance.randint(1, 40)])
        fed += len(piece)
        assert follower.is_between_packets == (fed in ends)
    assert follower.generation == first[1]


def test_a_server_without_packet_sizes_is_recognised():
    follower = rpc.ReplyFollower()
    follower.feed(rpc.greeting("server:a") + struct.pack("<iiiQ", 2, 1, 3, 0xABCD))
    assert (follower.generation, follower.is_between_packets) == (rpc.Generation.UNFRAMED, True)


@pytest.mark.parametrize(
    ("text", "key", "timeout_s"),
    [
        (b"client:", "", None),
        (b"client:a:0.5 -timeout=10.0", "a:0.5", 10),
        (b"client: -timeout=0", "", None),
        (b"client:a  -other -timeout=1e3", "a", 1000),
    ],
)
def test_greetings(text, key, timeout_s):
    greeting = rpc.read_greeting(text)
    assert (greeting.key, greeting.timeout_s) == (key, timeout_s)
