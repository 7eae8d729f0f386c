"""The one way from an imported graph to its tasks, for tunes, builds, tests and benchmarks."""

from collections.abc import Callable, Collection
from functools import partial

from tunefleet.compiler.graph.ir import Graph
from tunefleet.compiler.graph.rewriter import Rewriter
from tunefleet.compiler.passes.concatenation import InPlaceConcatenation
from tunefleet.compiler.passes.conv1d_as_2d import SignalsAsImages
from tunefleet.compiler.passes.folding import Folding
from tunefleet.compiler.passes.fusion import fuse
from tunefleet.compiler.passes.half_sums import HalfSums
from tunefleet.compiler.passes.layout import Layout
from tunefleet.compiler.passes.overflow_flags import OverflowFlags
from tunefleet.compiler.passes.quantisation import Quantisation
from tunefleet.compiler.passes.shared_embeddings import SharedEmbeddings
from tunefleet.compiler.passes.states import StatesInPlace, states_of, with_wide_caches
from tunefleet.compiler.tasks.float16 import check_flag, check_overflows, input_of
from tunefleet.compiler.tasks.partitioning import Model, partition
from tunefleet.core.hardware import Target


def compile(
    graph: Graph, target: Target, rounded_layers: Collection[str] = (), half_terms: int = 0
) -> Model:
    """Runs the passes, and cuts the result into tasks. The given graph is left as it is.

    `rounded_layers` names the model's nodes whose precision `--precision` has lowered. With
    `half_terms`, a CPU may add so many of their terms in float16.
    """
    graph = with_wide_caches(graph)
    states, flagged = states_of(graph), list[str]()
    flags_overflows = bool(rounded_layers and target.gpu)
    sums_halves = bool(rounded_layers and half_terms and not target.gpu)
    passes: list[Callable[[Graph, Target], Rewriter] | None] = [
        StatesInPlace,
        SharedEmbeddings,
        SignalsAsImages,
        Quantisation,
        Folding,
        partial(OverflowFlags, layers=rounded_layers, flagged=flagged) if flags_overflows else None,
        partial(HalfSums, layers=rounded_layers, terms=half_terms) if sums_halves else None,
        Layout,
        InPlaceConcatenation,
    ]
    for rewriter in filter(None, passes):
        graph = rewriter(graph, target).run()
    model = partition(graph, fuse(graph, target), states)
    if flagged:
        return check_flag(model, [input_of(layer) for layer in flagged])
    model = check_overflows(model, rounded_layers)
    return check_flag(model, ["a sum in a layer"]) if sums_halves else model
