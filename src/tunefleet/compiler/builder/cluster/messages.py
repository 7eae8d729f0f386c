"""What passes between a tune and its Ray driver. Jobs and answers stay pickled on the way."""

from typing import NamedTuple


class Order(NamedTuple):
    number: int
    job: bytes
    deadline_s: float


class Cancel(NamedTuple):
    numbers: list[int]


class Done(NamedTuple):
    number: int
    answer: bytes | None = None  # or a `JobError`. Without an error either, no node was left for it
    error: str | None = None  # of Ray's


class NodeFault(NamedTuple):
    node: str
    cause: str


class Nodes(NamedTuple):
    machines: int
    cores: int
    refusals: list[str]  # those that are new
