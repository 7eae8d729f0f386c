"""Who gets which device: a pure state machine, and a thin asyncio shell. It imports no TVM."""
