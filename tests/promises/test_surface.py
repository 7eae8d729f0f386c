"""What programs may rely on.

surface.txt is the first release's, and never changes. What later releases offer goes in
additions.txt, so that the surface cannot grow unnoticed. No line of either is ever taken away.
"""

import dataclasses
import inspect
import re
from collections import Counter
from pathlib import Path

import typer

import tunefleet
from tunefleet.cli.main import app
from tunefleet.compiler.link.header import header_text
from tunefleet.core.checks import Hop
from tunefleet.fleet.tracker import web
from tunefleet.net.protocol import fleet
from tunefleet.runtime import model
from tunefleet.tuner.report import logs, result, tunes
from tunefleet.tuner.tvm_api.kernel import KernelTrial, TunedKernel


def signature(name, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        default = "" if each.default is each.empty else f"={each.default!r}"
        place = "" if each.kind == each.KEYWORD_ONLY else f" at {position}"
        yield f"{name}({each.name}{default}){place}"


def surface():
    yield from (f"tunefleet.{name}" for name in tunefleet.__all__)
    from tunefleet.compiler.codegen.user_knobs import TemplateKnobs

    functions = {
        **{name: getattr(tunefleet, name) for name in ("build", "load", "tune", "tune_kernel")},
        "Runner": tunefleet.Runner._cls.__init__,
        "Model.run": model.Model.run,
        "Model.reset": model.Model.reset,
        "Model.seed": model.Model.seed,
        **{f"model.{name}": getattr(model, name) for name in ("load", "run")},
        **{f"knobs.{n}": getattr(TemplateKnobs, n) for n in ("choice", "order", "split")},
    }
    for name, function in functions.items():
        yield from signature(name, function)
    for kind in (KernelTrial, TunedKernel):
        yield from (f"{kind.__name__}.{field.name}" for field in dataclasses.fields(kind))
    for kind in (
        *(result.Result, result.KernelResult, result.DeviceResult, result.AcceleratorResult, Hop),
        *(
            tunes.TuneReport,
            tunes.Failure,
            tunes.Loss,
            logs.LogReport,
            logs.LoggedTask,
            logs.Streak,
        ),
        *(fleet.Status, fleet.DeviceStatus, fleet.KeyStatus, fleet.Wait),
    ):
        yield from (f"{kind.__name__}.{name}" for name in kind.__struct_fields__)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"tunefleet {name} {flag}" for each in command.params for flag in each.opts)
    yield from (f"GET {route}" for route in ["/", *web.ROUTES])
    empty = {"inputs": [], "outputs": [], "architecture": "", "threads": 1, "backend": "cpu"}
    yield from re.findall(r"^\w.*\);$", header_text(empty), re.MULTILINE)


def listed(name):
    return Counter(Path(__file__).with_name(name).read_text().splitlines())


def test_every_promise_of_the_first_release_is_kept():
    assert not listed("surface.txt") - Counter(surface())


def test_all_else_that_is_offered_is_listed_as_an_addition():
    assert Counter(surface()) - listed("surface.txt") == listed("additions.txt")
