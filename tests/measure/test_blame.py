"""The queue's rules of blame, for any order of events."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from tunefleet.measure.blame import KilledDevicesError, Suspect
from tunefleet.measure.requests import Measured, PoolError, Request, RequestQueue
from tunefleet.runtime.formats.runner import Blob, Program

EVENTS = st.lists(
    st.tuples(
        st.sampled_from(["take", "take", "finish", "blame", "lose", "return"]), st.integers(0, 2)
    ),
    max_size=80,
)


def take(queue, missing_bytes=len):
    return queue.take(missing_bytes, suspects_too=True)


@given(EVENTS, st.integers(1, 4))
def test_no_request_is_dropped_doubled_or_blamed_unfairly(events, count):
    async def play():
        queue, running = RequestQueue(), {}
        requests = [Request([], Suspect()) for _ in range(count)]
        losses = {request: [] for request in requests}
        for request in requests:
            queue.add(request)
        for event, device in events:
            if device not in running:
                if request := take(queue):
                    assert request not in running.values()
                    running[device] = request
            elif event == "finish":
                running.pop(device).finish(Measured([], "", 1))
            elif event == "return":
                queue.put_back(running.pop(device))
            elif event != "take":
                losses[running[device]].append(event)
                queue.lose(running.pop(device), "gone", blamed=event == "blame")

        waiting = [*iter(lambda: take(queue), None), *running.values()]
        for request in requests:
            assert waiting.count(request) == (not request.answer.done())
            error = request.answer.done() and request.answer.exception()
            banned = losses[request].count("blame") == 2
            assert isinstance(error, KilledDevicesError) == banned
            assert isinstance(error, PoolError) == (len(losses[request]) == 5 and not banned)

    asyncio.run(play())


def test_a_device_prefers_work_whose_data_it_has_and_none_waits_for_ever():
    async def play():
        queue, large = RequestQueue(), Blob(bytes(1 << 20))
        queue.add(far := Request([(Program(large, [], []), None)]))
        for _ in range(50):
            queue.add(Request([]))
        taken = iter(lambda: take(queue, lambda blobs: sum(len(b.data) for b in blobs)), None)
        assert list(taken).index(far) == 24

    asyncio.run(play())
