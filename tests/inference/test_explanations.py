import dataclasses

import numpy as np
import pytest
from detectors import noise_inputs, person_context, small_detector
from PIL import Image

from ctx_tf.inference.explanations import class_scores, gather_evidence
from ctx_tf.layers import RelationContext
from ctx_tf.models.contexts.local_scene import LocalSceneContext
from ctx_tf.reporting.explanation import draw_explanation
from ctx_tf.structures.tensors import ContextOutput


@pytest.mark.parametrize("mean", [False, True])
def test_each_step_rescales_the_first_regions_to_the_weight_of_all(mean):
    relations = RelationContext(relation_width=4, width=None, mean=mean)
    context = LocalSceneContext(relations, regions=3)
    detector = small_detector(context, person_context())
    kernel = np.zeros(detector.final.scores.kernel.shape)
    kernel[8:12] = np.random.default_rng(0).normal(0, 1, kernel[8:12].shape)  # After fc7's rows.
    detector.final.scores.kernel.assign(kernel)
    forward = detector.forward(noise_inputs(1))
    steps, regions = (
        gather_evidence(detector, forward).steps.scores.numpy(),
        context.context_regions(forward),
    )
    each = [relations(forward.regions.boxes, *(x[:, t : t + 1] for x in regions)) for t in range(4)]
    for t in range(5):
        features = sum(each[:t], 0 * each[0]) * (1 if mean else 4) / max(t, 1)
        outputs = forward.context_outputs | {"local_scene": ContextOutput(features)}
        expected = class_scores(detector.correct(forward, outputs), forward.selected)
        np.testing.assert_allclose(steps[..., t], expected, atol=1e-5)
    valid = forward.selected.valid.numpy()
    np.testing.assert_allclose(steps[valid][:, -1], forward.selected.scores[valid], atol=1e-5)
    assert np.ptp(steps[valid], axis=-1).max() > 0.01


@pytest.fixture(scope="module")
def field(predictor, scenes):
    [result] = predictor.stream([np.array(scenes[1].resize((512, 300)))], 0.3, explain=True)
    return result


def test_the_explanation_is_of_the_detections(predictor, field):
    why, found = field.explanation, field
    [plain] = predictor.predict([field.image], 0)
    np.testing.assert_allclose(found.scores, plain.scores, atol=1e-6)
    assert why.pixels.shape == (150, 256, 3)
    places = [found.scores.tolist().index(score) for score in why.scores]
    assert why.names == [found.names[place] for place in places] != []
    np.testing.assert_allclose(why.boxes * 2, found.boxes[places], atol=1e-3)
    np.testing.assert_allclose(why.steps.scores[:, -1], why.scores, atol=1e-5)
    people, confidences, _, final, heat = why.guesses
    person, kind = np.unravel_index(confidences.argmax(), confidences.shape)
    sigma = 0.15 * (people[person, 3] - people[person, 1])
    x, y = (final[person, kind, :2] + final[person, kind, 2:]) / 2
    rows, columns = np.mgrid[2:152:4, 2:256:4]
    bump = confidences.max() * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * sigma**2))
    assert heat[..., kind].max() == pytest.approx(bump.max(), abs=1e-4)
    assert heat[..., kind].argmax() == bump.argmax()


def test_there_are_panels_for_the_contexts_at_hand_and_names_stay_text(field):
    why, awkward = field.explanation, r"_$\frac{$ 100%"
    why = dataclasses.replace(why, names=[awkward] * len(why.names), add_ons=[awkward] * 2)
    both = draw_explanation(why)
    scene_only = draw_explanation(dataclasses.replace(why, guesses=None))
    neither = draw_explanation(dataclasses.replace(why, guesses=None, steps=None))
    assert both.height // 2 == scene_only.height == neither.height
    assert both.width == scene_only.width == 3 * neither.width


def test_the_command_draws_one_more_picture_and_never_reads_it(predict, scenes, tmp_path):
    scenes[1].save("field.png")
    Image.new("RGB", (3, 40)).save("nothing.png")
    assert predict("--images=.", "--explain") == 0
    assert predict("--images=.") == 0
    assert {path.name for path in (tmp_path / "out").rglob("*.jpg")} == {
        f"{name}.png.{kind}.jpg" for name in ("field", "nothing") for kind in ("drawn", "explained")
    }
