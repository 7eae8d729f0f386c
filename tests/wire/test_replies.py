"""Whatever a peer sends is decoded or refused."""

import itertools
import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunefleet.devices import survey
from tunefleet.hardware import derive_target
from tunefleet.wire import rpc, runner, tracker
from tunefleet.wire.binary import ProtocolError, span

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
        rpc.check_initialised,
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
    rpc.check_initialised(struct.pack("<iii", rpc.Code.RETURN, 1, 0))
    with pytest.raises(rpc.OldServerError):
        rpc.check_initialised(struct.pack("<iii", rpc.Code.RETURN, 1, 4))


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


def profile(cores=8, **files):
    named = {getattr(survey, name): text for name, text in files.items()}
    return survey.read_profile("x86_64", cores, dict.fromkeys(survey.FILES, "") | named)


AVX2 = "sse4_1 sse4_2 ssse3 popcnt avx avx2 fma f16c bmi1 bmi2 movbe abm"


@pytest.mark.parametrize(
    ("flags", "cpu", "lanes"),
    [
        ("sse2", "x86-64", 4),
        (AVX2.replace("fma", ""), "x86-64-v2", 4),
        (AVX2, "x86-64-v3", 8),
        (AVX2 + " avx512f avx512bw avx512cd avx512dq avx512vl", "x86-64-v4", 16),
    ],
)
def test_the_target_follows_the_flags(flags, cpu, lanes):
    target = derive_target(profile(CPU_INFO=f"model name\t: A: B\nflags\t\t: {flags}\n"))
    assert (target.llvm["mcpu"], target.lanes, target.profile.cpu) == (cpu, lanes, "A: B")


@pytest.mark.parametrize(("quota", "cores"), [("max 100000\n", 8), ("150000 100000\n", 2), ("", 8)])
def test_a_containers_quota_limits_the_cores(quota, cores):
    assert profile(CPU_QUOTA=quota).cores == cores


@given(st.text())
def test_any_files_give_a_usable_profile(text):
    found = survey.read_profile("aarch64", 0, dict.fromkeys(survey.FILES, text))
    assert derive_target(found).threads == 1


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
