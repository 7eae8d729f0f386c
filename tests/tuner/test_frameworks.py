"""PyTorch and TFLite. `make checks` runs these in an environment that has the extras."""

import subprocess
import sys

import numpy as np
import pytest
from support.building import make_with

import tunefleet

pytestmark = pytest.mark.long

KERAS = """
import sys, keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
x = picture = keras.Input((24, 24, 3), batch_size=1, name="picture")
x = keras.layers.Conv2D(16, 3, 2, "same", activation="relu")(x)
x = keras.layers.Add()([x, keras.layers.DepthwiseConv2D(3, padding="same", activation="relu6")(x)])
x = keras.layers.Conv2D(24, 1)(keras.layers.MaxPool2D()(x))
scores = keras.layers.Dense(10, "softmax")(keras.layers.GlobalAveragePooling2D()(x))
converter = tf.lite.TFLiteConverter.from_keras_model(keras.Model(picture, [scores, x]))
if sys.argv[2] == "int8":
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    pictures = np.random.default_rng(0).random((9, 1, 1, 24, 24, 3), "f")
    converter.representative_dataset = lambda: map(list, pictures)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
open(sys.argv[1], "wb").write(converter.convert())
"""


@pytest.fixture
def torch():
    pytest.importorskip("onnxscript")
    return pytest.importorskip("torch")


@pytest.fixture
def module(torch):
    class Scorer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.drop = torch.nn.Embedding(50, 16), torch.nn.Dropout()
            self.norm, self.out = torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 4)

        def forward(self, ids, weights, unused=None):
            pooled = (self.drop(self.embed(ids)) * weights[..., None]).mean(1)
            return {"scores": self.out(self.norm(pooled)), "pooled": pooled}

    return Scorer()


def sample(torch, length):
    return torch.randint(50, (1, length)), torch.rand(1, length)


def assert_same_at(torch, module, out, length):
    ids, weights = sample(torch, length)
    ours = tunefleet.load(out).run({"ids": ids.numpy(), "weights": weights.numpy()})
    for got, wanted in zip(ours, module.eval()(ids, weights).values(), strict=True):
        np.testing.assert_allclose(got, wanted.detach(), atol=1e-5)


def test_a_module_takes_the_sizes_between_its_samples(executor, tmp_path, torch, module):
    result = make_with(executor, module, tmp_path, 3, samples=[sample(torch, n) for n in (1, 12)])
    assert (result.verified, result.reference, module.training) == (True, "PyTorch", True)
    assert_same_at(torch, module, tmp_path, 7)


def test_a_module_takes_a_range_from_one_sample(executor, tmp_path, torch, module):
    assert make_with(executor, module, tmp_path, None, {"*": "1x1..30"}, sample(torch, 1)).verified
    assert_same_at(torch, module, tmp_path, 30)


def test_a_module_needs_a_sample_that_it_can_run(executor, tmp_path, torch, module):
    with pytest.raises(tunefleet.InputError, match="Scorer needs a sample"):
        make_with(executor, module, tmp_path)
    with pytest.raises(tunefleet.InputError, match="cannot export the module Scorer"):
        make_with(executor, module, tmp_path, samples=torch.ones(1, 3).long())


def test_a_saved_program_keeps_its_own_ranges(executor, tmp_path, torch, module):
    sizes = [{1: torch.export.Dim("length", min=2, max=20)}] * 2
    program = torch.export.export(module.eval(), sample(torch, 5), dynamic_shapes=sizes)
    torch.export.save(program, path := tmp_path / "scorer.pt2")
    result = make_with(executor, path, tmp_path / "out")
    assert (result.verified, result.reference) == (True, "PyTorch")
    assert_same_at(torch, module, tmp_path / "out", 20)


@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_tflite_keeps_its_names_and_layouts(executor, tmp_path, kind):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    subprocess.run([sys.executable, "-c", KERAS, path := tmp_path / "m.tflite", kind], check=True)
    result = make_with(executor, path, tmp_path / "out")
    assert (result.verified, result.reference) == (True, "LiteRT")
    assert any("8-bit" in each.name for each in result.kernels) == (kind == "int8")

    interpreter = litert.Interpreter(str(path))
    interpreter.allocate_tensors()
    (details,) = interpreter.get_input_details()
    x = np.random.default_rng(0).uniform(-100, 100, (1, 24, 24, 3)).astype(kind)
    interpreter.set_tensor(details["index"], x)
    interpreter.invoke()
    ours = tunefleet.load(tmp_path / "out").run({details["name"]: x})
    for got, wanted in zip(ours, interpreter.get_output_details(), strict=True):
        right = interpreter.get_tensor(wanted["index"]).astype(float)
        np.testing.assert_allclose(got, right, atol=2 if kind == "int8" else 1e-3)

    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(tunefleet.InputError, match="cut off or damaged"):
        make_with(executor, path, tmp_path / "out")
