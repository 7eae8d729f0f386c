"""Carries winning knobs over to tasks of a similar shape."""

import math
from collections.abc import Iterator, Mapping

from tunefleet.constructors import Constructor
from tunefleet.graph.tasks import Task
from tunefleet.kernels import Constructed
from tunefleet.tensors import Shape

_NEAREST = 2


def sizes_of(task: Task) -> Shape:
    """Those that decide which knobs suit it."""
    first = task.graph.nodes[0]
    names = (*first.inputs[: 2 if task.anchor else 1], first.output)
    return tuple(size for name in names for size in task.graph.shape(name))


class Lessons:
    def __init__(self) -> None:
        self._winners: dict[str, tuple[Shape, Constructed]] = {}

    def learn(self, key: str, sizes: Shape, winner: Constructed) -> None:
        self._winners[key] = sizes, winner

    def suggest(self, task: Task, constructors: Mapping[str, Constructor]) -> Iterator[Constructed]:
        """The nearest tasks' winners, with each knob at the nearest value that this task has."""
        own = sizes_of(task)
        others = [
            (sum(abs(math.log(a / b)) for a, b in zip(own, sizes, strict=True) if a and b), winner)
            for key, (sizes, winner) in self._winners.items()
            if key != task.key and len(sizes) == len(own) and winner.constructor in constructors
        ]
        for _, winner in sorted(others, key=lambda other: other[0])[:_NEAREST]:
            constructor = constructors[winner.constructor]
            knobs = {
                name: min(values, key=lambda value: abs(value - winner.knobs.get(name, 0)))
                for name, values in constructor.choices().items()
            }
            if constructor.estimate(knobs) < math.inf:
                yield Constructed(winner.constructor, knobs)
