import dataclasses
import io
import itertools

import numpy as np
import pytest
from PIL import Image

from ctx_tf.data.augmentation import Augmentation
from ctx_tf.data.batches import training_batches
from ctx_tf.data.canvas import Canvases
from ctx_tf.data.dataset import Example, Proposed
from ctx_tf.data.views import View, Views

PERSON, HELMET, DOG = range(3)
BOXES = np.array([[60.0, 40, 140, 220], [80, 10, 120, 38], [200, 120, 300, 200]])
COLOURS = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255]])
GEOMETRY = Augmentation(zoom=(0.6, 2.0), brightness=0, contrast=0, saturation=0)
DRAWS = [View(draw % 2, draw % 3 == 0, draw) for draw in range(1, 80)]


class Encoded:
    def __init__(self, pixels):
        self._file = io.BytesIO()
        Image.fromarray(pixels).save(self._file, "PNG")

    def read_bytes(self):
        return self._file.getvalue()


def example(boxes=BOXES, scale=1):
    """A red person who owns a green helmet, and a blue dog, on black."""
    boxes, count = boxes * scale, len(boxes)
    pixels = np.zeros((240 * scale, 320 * scale, 3), np.uint8)
    for (x1, y1, x2, y2), colour in zip(boxes.astype(int), COLOURS, strict=False):
        pixels[y1:y2, x1:x2] = colour
    labels, owners = np.arange(count, dtype=np.int32), np.int32([-1, PERSON, -1][:count])
    fields = boxes, labels, np.zeros(count, bool), np.ones(count), (0,) * count, (None,) * count
    proposed = Proposed(boxes, labels, np.ones(count, np.float32))
    return Example(0, "a.png", Encoded(pixels), *pixels.shape[:2], *fields, owners, proposed)


def views_of(augmentation=GEOMETRY, examples=None, **options):
    examples = examples or [example(), example(scale=4)]
    return Views(examples, Canvases([(192, 256)]), augmentation=augmentation, **options)


def test_boxes_cover_their_objects_pixels_and_little_else_has_such_pixels():
    views = views_of()
    for view in DRAWS:
        image, truth = views.image(view), views.truth(view, views.rows([view]))
        coloured = (np.abs(image[:, :, None] - COLOURS) < 60).all(axis=-1)
        unexplained, used = coloured.copy(), truth.valid | truth.crowd
        for box, label in zip(truth.boxes[used], truth.labels[used], strict=True):
            x1, y1, x2, y2 = np.round(box).astype(int)
            assert coloured[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1, label].all()
            unexplained[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1, label] = False
        assert unexplained.sum() < 0.1 * 4 * 80 * 180 * 0.8**2  # Slivers of people at most.
        assert (truth.boxes[:, 2:] <= views.sizes(view)["image_size"][::-1]).all()


def test_links_follow_their_rows_and_end_with_the_owner():
    views, seen = views_of(), set()
    for view in DRAWS:
        truth = views.truth(view, 16)
        for helmet in np.flatnonzero(truth.valid & (truth.labels == HELMET)):
            seen.add("unowned" if (owner := truth.owners[helmet]) < 0 else "owned")
            if owner >= 0:
                assert truth.valid[owner]
                assert truth.labels[owner] == PERSON
                assert 0 <= truth.boxes[owner, 1] - truth.boxes[helmet, 3] < 4
    assert seen == {"owned", "unowned"}


def test_a_person_who_lost_an_item_to_the_crop_is_truncated():
    views, seen = views_of(), set()
    for view in DRAWS:
        truth = views.truth(view, 16)
        for person in np.flatnonzero(truth.valid & (truth.labels == PERSON)):
            has_helmet = (truth.valid & (truth.owners == person)).any()
            seen.add((bool(has_helmet), bool(truth.truncated[person])))
    assert seen == {(True, False), (True, True), (False, True)}
    assert not views.truth(View(0), 16).truncated.any()


def test_proposals_from_files_follow_the_pixels_as_true_boxes_do():
    views = views_of(mirrored=[DOG, HELMET, PERSON])
    for view in DRAWS:
        truth, given = views.truth(view, 16), views.external_boxes(view, 12)
        rows = [
            sorted(map(tuple, np.c_[boxes, labels][valid].tolist()))
            for boxes, valid, labels in [
                (truth.boxes, truth.valid, truth.labels),
                (given["boxes"], given["valid"], given["labels"]),
            ]
        ]
        assert rows[0] == rows[1]


@pytest.mark.parametrize(("side", "is_kept"), [(6, False), (3, True)])
def test_what_shrinks_to_a_speck_is_ignored_unless_it_was_one(side, is_kept):
    tiny = example(np.array([[150.0, 100, 150 + side, 100 + side]]))
    truth = views_of(Augmentation((0.5, 0.5), mosaic=0), [tiny]).truth(View(0, draw=1), 16)
    assert (truth.valid[0], truth.crowd[0]) == (is_kept, not is_kept)


def test_an_image_without_objects_gives_none():
    views = views_of(examples=[example(np.zeros((0, 4)))] * 2)
    assert not any(views.truth(view, views.rows([view])).valid.any() for view in DRAWS[:8])


def test_colours_vary_but_keep_their_hue():
    views = views_of(Augmentation((1, 1), mosaic=0))
    people = np.array([views.image(View(0, draw=draw))[100, 80] for draw in range(1, 30)], int)
    assert np.ptp(people[:, 0]) > 50
    assert (people[:, 1] == people[:, 2]).all()
    assert (people[:, 0] > people[:, 1] + 60).all()


def test_a_view_depends_on_its_draw_alone():
    first, second = views_of(Augmentation()), views_of(Augmentation())
    expected = [first.image(view) for view in DRAWS[:5]]
    np.testing.assert_array_equal([second.image(view) for view in DRAWS[4::-1]], expected[::-1])
    assert len({image.tobytes() for image in expected}) == 5


@pytest.mark.parametrize(("most", "distinct"), [(None, 60), (9, 8), (6, 6), (5, 60)])
def test_two_images_go_round_their_views_only_with_three_or_more_each(most, distinct):
    views = views_of(dataclasses.replace(GEOMETRY, views=most))
    batches = itertools.islice(training_batches(views, 2, True, 0), 30)
    assert len({view for batch in batches for view in batch}) == distinct
