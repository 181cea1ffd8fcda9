from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from ctx_tf.data.dataset import Category, Example
from ctx_tf.reporting.drawing import class_colour, contact_sheet, draw_detections, draw_example
from ctx_tf.structures.detections import Detections

GREY = 90


def grey(height=480, width=640):
    return np.full((height, width, 3), GREY, np.uint8)


def found(boxes, names=None, attached_to=None):
    count = len(boxes)
    return Detections(
        np.array(boxes, np.float32).reshape(-1, 4),
        np.full(count, 0.9),
        list(range(count)),
        names or ["thing"] * count,
        np.array(attached_to or [-1] * count, np.int32),
        np.zeros(count),
    )


def drawn(image, detections):
    return np.asarray(draw_detections(image, detections))


def test_nothing_found_leaves_the_image_as_it_is():
    np.testing.assert_array_equal(drawn(grey(), found([])), grey())


def test_a_small_image_is_enlarged_with_its_boxes():
    image = grey(192, 256)
    picture = drawn(image, found([[50, 50, 100, 100]]))
    assert picture.shape == (576, 768, 3)
    assert tuple(picture[225, 149]) == class_colour(0)
    assert (image == GREY).all()


def test_labels_grow_with_the_image():
    picture = drawn(grey(2000, 3000), found([[1000, 1000, 1500, 1500]]))
    assert (picture[:990, :, 0] == 0).any(axis=1).sum() > 35


def test_a_large_image_is_shrunk_with_its_boxes():
    image = grey(3001, 4000)
    image[2000:] = 200
    picture = drawn(image, found([[1000, 1000, 1600, 1600]]))
    assert picture.shape == (1501, 2000, 3)
    assert tuple(picture[650, 497]) == class_colour(0)
    np.testing.assert_array_equal(picture[:, 0], image[::2, 0])


def test_labels_do_not_bury_a_crowd():
    corners = np.mgrid[10:620:30, 10:450:45].reshape(2, -1).T
    boxes = np.hstack([corners, corners + np.array([20, 35])])
    picture = drawn(grey(), replace(found(boxes), category_ids=[0] * len(boxes)))
    clear = [(picture[y1 + 2 : y2 - 2, x1 + 2 : x2 - 2] == GREY).mean() for x1, y1, x2, y2 in boxes]
    assert np.mean(clear) > 0.95


def test_labels_hide_no_small_object():
    boxes = [[0, 0, 12, 12], [300, 200, 312, 212], [320, 183, 332, 195], [628, 468, 640, 480]]
    picture = drawn(grey(), found(boxes))
    for x1, y1, x2, y2 in boxes:
        assert (picture[y1 + 2 : y2 - 3, x1 + 2 : x2 - 3] == GREY).all()


@pytest.mark.parametrize(("owner", "colour"), [(0, class_colour(1)), (-1, (GREY,) * 3)])
def test_a_line_joins_an_object_to_its_person(owner, colour):
    detections = found([[100, 100, 200, 300], [400, 190, 420, 210]], attached_to=[-1, owner])
    assert tuple(drawn(grey(), detections)[200, 300]) == colour


def test_letters_beyond_ascii_have_their_own_shapes():
    pictures = {drawn(grey(), found([[9, 99, 99, 199]], [name])).tobytes() for name in "éжЩλ"}
    assert len(pictures) == 4


@pytest.mark.parametrize("name", ["", "two\nlines", "x" * 5000, "安全帽"])
def test_any_name_stays_on_one_short_line(name):
    picture = drawn(grey(), found([[100, 100, 100, 100]], [name]))
    rows, columns = np.nonzero((picture != GREY).any(axis=2))
    assert np.ptp(rows) < 30
    assert np.ptp(columns) < 500


def test_an_example_takes_its_colours_from_the_category_ids(tmp_path):
    boxes = np.array([[100.0, 100, 200, 300], [400, 190, 420, 210]])
    labels, crowd, owners = np.array([1, 0]), np.array([True, False]), np.array([-1, 0])
    example = Example(
        1, "a", tmp_path, 480, 640, boxes, labels, crowd, np.ones(2), (1, 2), (None, None), owners
    )
    picture = draw_example(grey(), example, [Category("h", "hat"), Category(7, "person")])
    assert picture.getpixel((99, 250)) == class_colour(7)
    assert picture.getpixel((300, 200)) == class_colour("h")


def test_a_contact_sheet_holds_every_image_in_reading_order():
    images = [Image.new("RGB", (100, 50), (index, 0, 0)) for index in range(5)]
    sheet = contact_sheet(images)
    assert [sheet.getpixel((50 + i % 3 * 106, 25 + i // 3 * 56))[0] for i in range(6)] == [
        *range(5),
        255,
    ]
    assert contact_sheet([Image.new("RGB", (1600, 400))]).size == (812, 212)
    assert contact_sheet([]).getcolors()[0][1] == (255, 255, 255)
