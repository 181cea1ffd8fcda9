import numpy as np
import pytest
import tensorflow as tf
from detectors import local_scene, noise_inputs, person_context, small_detector

from ctx_tf.benchmark.inference import admit_people, with_contexts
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
