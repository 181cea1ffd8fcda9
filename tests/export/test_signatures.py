from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from ctx_tf.data.canvas import Canvases
from ctx_tf.data.dataset import Category
from ctx_tf.export.signatures import DECODED, class_numbers, signatures
from ctx_tf.models.storage import TrainedDetector
from ctx_tf.structures.tensors import PaddedDetections


class Echo:
    """A detector whose two boxes are the sizes that it was given."""

    canvases = ((64, 96), (96, 64), (64, 64))
    takes_boxes, items, threshold, proposer = False, (), 0.25, SimpleNamespace(count=3)

    def __call__(self, inputs):
        sizes = [
            tf.shape(inputs["image"])[1:3],
            inputs["image_size"][0],
            inputs["original_size"][0],
        ]
        boxes = tf.cast(tf.reshape(tf.concat([*sizes, [0] * 6], 0), [1, 3, 4]), tf.float32)
        scores, labels = tf.constant([[0.9, 0.8, 0.0]]), tf.constant([[1, 0, 0]])
        found = PaddedDetections.unlinked(boxes, scores, labels, labels, scores > 0)
        return found._replace(
            owners=tf.constant([[-1, 0, -1]]), owner_scores=tf.constant([[0, 0.25, 0]])
        )


@pytest.fixture(scope="module")
def serve():
    model = TrainedDetector(Echo(), (Category(2**53 + 1, "gâteau"), Category(0, "人")))
    function, specs = signatures(model, max_pixels=10**6)[DECODED]
    traced = tf.function(function, specs, autograph=False)
    return lambda *size: {k: v.numpy()[0] for k, v in traced(np.zeros([1, *size, 3], "u1")).items()}


def test_large_ids_names_and_links_survive(serve):
    found = serve(10, 10)
    assert found["detection_classes"].tolist() == [0, 2**53 + 1, -1]
    assert [name.decode() for name in found["detection_names"]] == ["人", "gâteau", ""]
    assert found["detection_attached_to"].tolist() == [-1, 0, -1]
    assert found["detection_attachment_scores"].tolist() == [0, 0.25, 0]


def test_each_image_gets_the_canvas_that_predict_gives_it(serve):
    sizes = np.random.default_rng(0).integers(1, 300, (60, 2)).tolist()
    for size in [*sizes, [50, 50], [128, 129], [3, 192], [1, 999]]:
        canvas, resized = Canvases(Echo.canvases).fit(*size)
        echoed = serve(*size)["detection_boxes"][:, [1, 0, 3, 2]].ravel()[:6]
        assert echoed.tolist() == [*canvas, *resized, *size]


@pytest.mark.parametrize(
    ("ids", "numbers", "dtype"),
    [
        ([90, 0, -3], [90, 0, -3], np.int32),
        ([1, 2**31], [1, 2**31], np.int64),
        ([7, "cat"], [1, 2], np.int32),
        ([7, 2**63], [1, 2], np.int32),
    ],
)
def test_class_numbers(ids, numbers, dtype):
    found = class_numbers([Category(id_, str(id_)) for id_ in ids])
    np.testing.assert_array_equal(found, np.array(numbers, dtype), strict=True)
