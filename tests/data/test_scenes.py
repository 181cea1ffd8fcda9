import io
from collections import Counter
from dataclasses import replace
from random import Random

import gin
import numpy as np
import pytest
from PIL import Image

from ctx_tf.data.synthetic import scenes
from ctx_tf.data.synthetic.scenes import ADD_ONS, CLASSES, LOOK_ALIKES, generate_scenes
from ctx_tf.errors import UserError


@pytest.fixture(scope="module")
def examples():
    return generate_scenes(train=300, val=1).splits["train"]


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data))).astype(int)


def boxes_of(example, *names):
    return example.boxes[np.isin(example.labels, [CLASSES.index(name) for name in names])]


def centre(box):
    return (box[:2] + box[2:]) / 2


def gap(a, b):
    return np.linalg.norm(np.maximum(0, np.maximum(a[:2] - b[2:], b[:2] - a[2:])))


def screen_is_blue(example):
    x, y = centre(boxes_of(example, "monitor")[0]).astype(int)
    red, _, blue = pixels(example.source.read_bytes())[y, x]
    return blue > red


def test_a_scene_depends_on_seed_split_and_place_alone():
    def images(split, **settings):
        return [e.source.read_bytes() for e in generate_scenes(**settings).splits[split]]

    val = images("val", train=1, val=4)
    assert val == images("val", train=3, val=6)[:4]
    assert not set(val) & set(images("val", train=1, val=4, seed=7))
    assert not set(val) & set(images("train", train=4, val=1))


def test_gin_sets_the_sizes_and_ids_are_unique():
    gin.parse_config(["generate_scenes.train = 3", "generate_scenes.val = 2"])
    try:
        dataset = generate_scenes()
    finally:
        gin.clear_config()
    assert dataset.name == "scenes"
    assert [[e.id for e in split] for split in dataset.splits.values()] == [[1, 2, 3], [4, 5]]
    with pytest.raises(UserError, match="at least 1"):
        generate_scenes(train=0)


def test_boxes_are_valid_and_of_the_stated_sizes(examples):
    ids = [i for example in examples for i in example.annotation_ids]
    assert len(set(ids)) == len(ids) == sum(len(e.boxes) for e in examples)
    for example in examples:
        assert pixels(example.source.read_bytes()).shape == (192, 256, 3)
        assert (example.boxes >= 0).all()
        assert (example.boxes[:, 2:] <= [256, 192]).all()
        assert (example.boxes[:, 2:] - example.boxes[:, :2] > 11.9).all()
    for name, axis, low, high in [
        ("monitor", 0, 45, 65),
        ("mouse", 0, 14, 18),
        ("coaster", 0, 14, 18),
        ("person", 1, 60, 85),
        ("ball", 0, 12, 16),
    ]:
        boxes = np.concatenate([boxes_of(example, name) for example in examples])
        sizes = boxes[:, axis + 2] - boxes[:, axis]
        assert low - 0.02 <= sizes.min() < sizes.max() <= high + 0.02


def test_side_and_screen_colour_decide_the_class_and_neither_does_alone(examples):
    cases = Counter()
    for desk in examples[::2]:
        monitor, keyboard = boxes_of(desk, "monitor", "keyboard")
        blue = screen_is_blue(desk)
        assert 1 <= len(boxes_of(desk, *LOOK_ALIKES)) <= 3
        for name in LOOK_ALIKES:
            for box in boxes_of(desk, name):
                offset = centre(box)[0] - centre(monitor)[0]
                assert 55 <= abs(offset) <= 100
                assert min(gap(box, monitor), gap(box, keyboard)) > 22
                cases[name, blue, offset > 0] += 1
    right, left = True, False
    assert set(cases) == {
        ("mouse", True, right),
        ("coaster", True, left),
        ("mouse", False, left),
        ("coaster", False, right),
    }
    assert min(cases.values()) > 0.19 * cases.total()


def test_most_desks_hold_both_classes(examples):
    both = [all(len(boxes_of(desk, name)) for name in LOOK_ALIKES) for desk in examples[::2]]
    assert np.mean(both) > 0.8


def test_bats_and_balls_belong_to_their_person(examples):
    for example in examples:
        for box, label, owner in zip(example.boxes, example.labels, example.owners, strict=True):
            assert (owner >= 0) == (CLASSES[label] in ADD_ONS)
            person = example.boxes[owner]
            if owner >= 0:
                assert CLASSES[example.labels[owner]] == "person"
            if CLASSES[label] == "bat":
                assert gap(box, person) == 0
            if CLASSES[label] == "ball":
                distance = np.linalg.norm(centre(box) - centre(person)) / (person[3] - person[1])
                assert 0.7 < distance < 0.9
    assert {len(boxes_of(field, "person")) for field in examples[1::2]} == {1, 2}


@pytest.mark.parametrize("seed", range(20))
def test_pointing_elsewhere_moves_the_label_and_changes_nothing_near_any_ball(seed):
    first, *others = players = scenes.place_players(Random(seed))
    y, x = np.mgrid[:192, :256] + 0.5
    near = np.zeros((192, 256), bool)
    for player in players:
        for ball_x, ball_y in map(player.ball_centre, player.balls):
            near |= np.hypot(x - ball_x, y - ball_y) < player.ball_size / 2 + 24  # 1 px of blur.
    images = []
    for pose in first.balls:
        canvas, things = scenes.paint_field(Random(seed), [replace(first, pose=pose), *others])
        [box] = [thing.box for thing in things if thing.name == "ball" and thing.owner == 0]
        np.testing.assert_allclose(centre(np.array(box)), first.ball_centre(pose))
        images.append(pixels(canvas.png()))
    assert len({image.tobytes() for image in images}) in (3, 4)
    assert len({image[near].tobytes() for image in images}) == 1
