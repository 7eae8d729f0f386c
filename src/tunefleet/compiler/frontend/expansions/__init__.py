"""Expands the operators that have no kernel of their own into ones that have, and control nodes.

Read builder.py first. Each other module has the rules for a family of operators, but for two that
the rules share: data_sizes.py makes sizes of computed values, and loops.py builds a loop.
"""

from tunefleet.compiler.frontend.expansions import (
    attention,
    branches,
    computed_settings,
    einsum,
    fused,
    iterating,
    quantised,
    randomness,
    recurrent,
    retired,
    sampling,
    scattering,
    selecting,
    sequences,
    signals,
    simple,
)
from tunefleet.compiler.frontend.expansions.builder import Rule

_FAMILIES = (
    *(attention, branches, computed_settings, einsum, fused, iterating, randomness, recurrent),
    *(quantised, retired, sampling, scattering, selecting, sequences, signals, simple),
)
RULES: dict[str, Rule] = {op: rule for each in _FAMILIES for op, rule in each.RULES.items()}
# Their rules apply even if all of their inputs are constant.
NEVER_FOLDED = frozenset(
    ("Cast", "DequantizeLinear", "If", *iterating.RULES, *randomness.RULES, *sequences.RULES)
)
