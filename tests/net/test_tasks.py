import asyncio

import pytest

from tunefleet.net.tasks import within


def test_a_cancellation_that_comes_with_the_result_is_not_lost():
    async def play():
        waiting = asyncio.create_task(within(result := asyncio.Future(), 10))
        await asyncio.sleep(0)
        result.set_result(1)
        waiting.cancel()
        await asyncio.wait([waiting])
        assert waiting.cancelled()
        assert await within(asyncio.sleep(0, "done"), 10) == "done"
        with pytest.raises(asyncio.TimeoutError):
            await within(asyncio.Future(), 0.01)

    asyncio.run(play())
