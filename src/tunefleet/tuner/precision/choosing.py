"""Decides which of a float model's layers become narrow, within the user's bound on the error."""

import bisect
import math
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from tunefleet.compiler.ir import Graph
from tunefleet.core.errors import InputError
from tunefleet.core.log import Log
from tunefleet.core.quantities import counted, format_share
from tunefleet.core.samples import Sample
from tunefleet.core.tensors import Array
from tunefleet.measure.made_up_samples import made_up_samples
from tunefleet.measure.reference import Edit, Reference
from tunefleet.tuner.precision.accuracy import Results, error_between, top_class_agreement
from tunefleet.tuner.precision.calibrating import ranges_of
from tunefleet.tuner.precision.layers import Layers
from tunefleet.tuner.report.result import AccuracyResult

_HELD_OUT_EVERY = 4
_MADE_UP_COUNT = 2  # the first ones, whose values are of an ordinary size
_PROBING_SAMPLES = 3  # on which each layer is tried alone
# The library rounds near ties in its own way, which moves its error a little.
_MARGIN = 0.93


class Narrowing:
    """The layers' precisions, and the float model's answers that the choice is measured by."""

    def __init__(
        self,
        path: Path,
        graph: Graph,
        edits: Sequence[Edit],
        precision: str,
        rounds_inputs: bool,
        max_error: float,
        log: Log,
    ) -> None:
        self.samples = [*graph.samples] or [*islice(made_up_samples(graph), _MADE_UP_COUNT)]
        self._path, self._precision, self._max_error, self._log = path, precision, max_error, log
        self._folder = TemporaryDirectory(prefix="tunefleet-")
        self._layers = Layers(path, edits, precision, rounds_inputs, Path(self._folder.name))
        self._counted = [at for at, name in enumerate(graph.results) if name not in graph.states]
        self._names = [name for name in graph.results if name not in graph.states]
        self._held_out = list(range(len(self.samples)))
        self.layers = self._layers.names  # those that are narrow
        self._for_speed: list[str] = []
        self._for_accuracy: list[str] = []
        if precision == "int8" and self.layers:
            self._held_out = self._held_out[::-_HELD_OUT_EVERY]
            seen = [each for at, each in enumerate(self.samples) if at not in self._held_out]
            self._calibrate(seen)
        if not self.layers:
            raise InputError(
                f"{path} has no convolution or matrix product with float32 weights",
                "Leave --precision out: a model that is quantised already runs as it is",
            )
        self._wanted = self._run(self._layers.float_path, len(self._held_out))

    @property
    def float_path(self) -> Path:
        return self._layers.float_path

    def write(self) -> Path:
        """The model as it is chosen so far. The file lasts as long as this object."""
        return self._layers.write(self.layers)

    def leave_for_speed(self, layers: Collection[str]) -> None:
        self._for_speed = [name for name in self.layers if name in layers]
        self.layers = [name for name in self.layers if name not in layers]

    def meet_bound(self) -> None:
        """Leaves in float the layers that cost the most accuracy, as few as will do."""
        allowed, everything = _MARGIN * self._max_error, len(self._held_out)
        if (whole := self._error(self.layers, everything)) <= allowed:
            return
        self._log.note(
            f"With {counted(len(self.layers), 'layer')} in {self._precision}, the error would be "
            f"{format_share(whole)}. Finding those that cost the most accuracy"
        )
        alone = {name: self._error([name], _PROBING_SAMPLES) for name in self.layers}
        ranked = sorted(alone, key=alone.__getitem__)
        count = bisect.bisect(
            range(1, len(ranked)),
            False,
            key=lambda n: self._error(ranked[:n], everything) > allowed,
        )
        if not count:
            raise self._out_of_reach(self._error(ranked[:1], everything), whole)
        self._for_accuracy = [name for name in self.layers if name not in ranked[:count]]
        self.layers = [name for name in self.layers if name in ranked[:count]]

    def accuracy(self, outputs: Sequence[Mapping[str, Array]]) -> AccuracyResult:
        """From the library's outputs for each of `samples`, and perhaps for more after those."""
        given = [
            (at, outputs[number]) for at, number in enumerate(self._held_out) if outputs[number]
        ]
        got = [[each[name] for name in self._names] for _, each in given]
        wanted = [self._wanted[at] for at, _ in given]
        return AccuracyResult(
            float(f"{error_between(got, wanted):.3g}"),
            self._max_error,
            len(got),
            self.samples[0].is_made_up,
            top_class_agreement(got, wanted),
            len(self.layers),
            self._for_accuracy,
            self._for_speed,
        )

    def _calibrate(self, samples: Sequence[Sample]) -> None:
        ranges = ranges_of(self._layers.float_path, self._layers.inputs, samples)
        for tensor, ends in ranges.items():
            if not all(map(math.isfinite, ends)):
                raise InputError(
                    f"on the samples, the tensor {tensor!r} of {self._path} is not finite",
                    "Calibration needs real inputs on which the model works",
                )
        self._layers.ranges = ranges

    def _run(self, path: Path, count: int) -> Results:
        reference = Reference.of_model(path, threads=0, optimise=False)
        results = (reference.run(self.samples[at].inputs) for at in self._held_out[:count])
        return [[outputs[at] for at in self._counted] for outputs in results]

    def _error(self, layers: Collection[str], count: int) -> float:
        return error_between(self._run(self._layers.write(layers), count), self._wanted[:count])

    def _out_of_reach(self, least: float, whole: float) -> InputError:
        def bound(error: float) -> str:
            return format_share(1.06 * error / _MARGIN)  # as it is rounded to two figures

        advice = "Leave --precision out: the model's values do not fit that type"
        if math.isfinite(least):
            advice = f"--max-error {bound(least)} allows one layer"
            advice += f", and {bound(whole)} allows all" * math.isfinite(whole)
        return InputError(
            f"no layer of {self._path} can be {self._precision} with an error of at most "
            f"{format_share(self._max_error)}",
            advice,
        )
