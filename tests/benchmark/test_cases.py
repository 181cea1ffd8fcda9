import gzip
import json

import numpy as np
import pytest
import tensorflow as tf
from detectors import local_scene, noise_inputs, person_context, small_detector

from ctx_tf.benchmark.inference import admit_people, with_contexts
from ctx_tf.benchmark.stablehlo import write_program
from ctx_tf.errors import UserError


@pytest.fixture(scope="module")
def whole():
    return small_detector(local_scene(), person_context())


def test_the_control_has_the_weights_of_the_model(whole):
    kernel = whole.final.scores.kernel
    kernel.assign(np.random.default_rng(0).normal(size=kernel.shape))
    control = with_contexts(whole, [])
    inputs = tf.nest.map_structure(tf.constant, noise_inputs(1))
    ours, theirs = control.forward(inputs), whole.forward(inputs)
    expected = theirs.first_pass.logits + theirs.regions.features @ kernel[: whole.head.width]
    assert not control.contexts
    np.testing.assert_allclose(ours.head_outputs.logits, expected, atol=1e-4)
    with pytest.raises(UserError, match="both contexts"):
        with_contexts(control, ["person"])


def test_a_chosen_number_of_people_is_admitted(whole):
    assert admit_people(whole, {name: x[0] for name, x in noise_inputs(1).items()}, 3) == 3


def test_an_exported_program_lists_its_inputs_then_its_weights(tmp_path):
    weight, mask = tf.Variable([1.0, 3.0]), np.arange(300).reshape(2, 150) % 7 == 0

    @tf.function(jit_compile=True)
    def program(batch):
        return {"sum": tf.where(mask, batch["x"], 0.0) * weight[:, None]}

    write_program(tmp_path / "a", program, {"x": tf.ones([2, 150])})
    plan = json.loads((tmp_path / "a.json").read_text())
    assert plan["results"] == ["sum"]
    assert plan["arguments"] == [
        {"shape": [2, 150], "dtype": "float32", "values": [[1] * 150] * 2},
        {"shape": [2], "dtype": "float32", "mean": 2, "deviation": 1},
    ]
    text = gzip.decompress((tmp_path / "a.mlir.gz").read_bytes()).decode()
    assert mask.tobytes().hex() in text  # A byte each, as JAX reads them.
