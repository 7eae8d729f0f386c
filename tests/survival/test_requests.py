"""The queue's rules of blame, for any order of events."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from tunefleet.measure.requests import (
    FleetError,
    KilledDevicesError,
    Measured,
    Request,
    RequestQueue,
    Suspect,
)

EVENTS = st.lists(
    st.tuples(
        st.sampled_from(["take", "take", "finish", "blame", "lose", "return"]), st.integers(0, 2)
    ),
    max_size=80,
)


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
                if request := queue.take():
                    assert request not in running.values()
                    running[device] = request
            elif event == "finish":
                running.pop(device).finish(Measured([], "", 1))
            elif event == "return":
                queue.put_back(running.pop(device))
            elif event != "take":
                losses[running[device]].append(event)
                queue.lose(running.pop(device), "gone", blamed=event == "blame")

        waiting = [*iter(queue.take, None), *running.values()]
        for request in requests:
            assert waiting.count(request) == (not request.answer.done())
            error = request.answer.done() and request.answer.exception()
            banned = losses[request].count("blame") == 2
            assert isinstance(error, KilledDevicesError) == banned
            assert isinstance(error, FleetError) == (len(losses[request]) == 5 and not banned)

    asyncio.run(play())
