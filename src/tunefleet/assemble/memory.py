"""Places a model's tensors in one arena, reusing the space of those no longer needed."""

from tunefleet.graph.tasks import Model
from tunefleet.tensors import ceil_div

ALIGNMENT = 64  # which TVM's kernels assume


def aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def plan_arena(model: Model) -> tuple[dict[str, int], int]:
    """The offset of each tensor that is not constant, and the arena's size."""
    graph = model.graph
    owner = {name: name for name in graph.inputs.values()}
    born = dict.fromkeys(owner, -1)
    dies = dict(born)
    for moment, step in enumerate(model.steps):
        dies.update({owner[name]: moment for name in step.inputs if name in owner})
        owner[step.output] = step.output if step.task else owner[step.inputs[0]]
        if step.task:
            born[step.output] = dies[step.output] = moment
    dies.update({owner[name]: len(model.steps) for name in graph.outputs.values() if name in owner})

    spans: dict[str, tuple[int, int]] = {}
    live: list[str] = []
    for name, moment in born.items():
        live = [other for other in live if dies[other] >= moment]
        size, offset = aligned(graph.types[name].nbytes), 0
        for start, stop in sorted(spans[other] for other in live):
            if start - offset >= size:
                break
            offset = max(offset, stop)
        spans[name] = (offset, offset + size)
        live.append(name)
    size = max((stop for _, stop in spans.values()), default=0)
    return {name: spans[root][0] for name, root in owner.items()}, size
