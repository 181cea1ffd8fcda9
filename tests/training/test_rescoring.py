import numpy as np
import pytest
import tensorflow as tf
from detectors import noise_inputs, small_detector

from ctx_tf.errors import UserError
from ctx_tf.models.proposals.files import FileProposer
from ctx_tf.ops.matching import Truth
from ctx_tf.training.objectives import DetectionLoss
from ctx_tf.training.rescoring import RescoringLoss

OBJECT, CROWD = [0, 0, 40, 40], [50, 0, 96, 30]
ROWS = [
    (OBJECT, 2, 0.3),  # A duplicate, since the next scores higher.
    ([0, 0, 40, 28], 2, 0.6),  # Right, at IoU 0.7.
    (OBJECT, 1, 0.9),  # The wrong class.
    ([50, 40, 70, 60], 2, 0.2),  # Background.
    ([60, 5, 70, 15], 2, 0.8),  # In the crowd.
    ([0, 0, 0, 0], 0, 0.0),  # Padding.
]


@pytest.fixture(scope="module")
def loss_of():
    boxes, labels, scores = (tf.constant([column]) for column in zip(*ROWS, strict=True))
    given = {"boxes": tf.cast(boxes, tf.float32), "labels": labels, "scores": scores}
    detector = small_detector(proposer=FileProposer(len(ROWS), scored=True))
    inputs = noise_inputs(1) | {"external_boxes": given | {"valid": scores > 0}}
    return lambda loss, truth: loss(detector, detector.forward(inputs | {"truth": truth}))


def truth(valid, crowd):
    fields = np.float32([OBJECT, CROWD]), np.int32([2, 2]), valid, crowd, [-1, -1], [False] * 2
    return Truth(*(tf.constant(field)[None] for field in fields))


def test_each_object_has_one_right_box_whose_target_grows_with_its_fit(loss_of):
    loss = loss_of(RescoringLoss(), truth([True, False], [False, True]))["class"]
    likelihoods = [0.7, 0.6**0.75 * 0.4**0.25, 0.1, 0.8]
    np.testing.assert_allclose(loss, [-np.log(likelihoods).mean()], rtol=1e-4)


def test_without_objects_every_box_is_wrong(loss_of):
    loss = loss_of(RescoringLoss(), truth([False] * 2, [False] * 2))["class"]
    np.testing.assert_allclose(loss, [-np.log([0.7, 0.4, 0.1, 0.8, 0.2]).mean()], rtol=1e-4)


def test_the_loss_for_plain_proposals_is_refused(loss_of):
    with pytest.raises(UserError, match=r"gin/results\.gin"):
        loss_of(DetectionLoss(), truth([True] * 2, [False] * 2))
