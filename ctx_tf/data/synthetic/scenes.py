"""Generated scenes in which only context can tell some objects apart.

Desks. Mice and coasters look the same. A blue screen has mice on its right and coasters on its
left; an orange screen has the reverse. The colour is a coin toss, so neither an object's looks, its
place nor the colour alone says anything of its class. The rule is not mirror-symmetric: a flipped
desk has the wrong labels, so train on these scenes without horizontal flips.

Fields. Three or four identical balls surround a person, and only the one that the person points at
is labelled. It is drawn by lot after all are placed, and the arm ends well short of it.
"""

import math
from dataclasses import dataclass
from itertools import permutations, product
from random import Random
from typing import NamedTuple

import gin
import numpy as np

from ctx_tf.data.dataset import Category, Dataset, Example
from ctx_tf.data.synthetic import painting as paint
from ctx_tf.data.synthetic.painting import HEIGHT, WIDTH, Box, Canvas, Figure, Point
from ctx_tf.errors import UserError
from ctx_tf.structures.detections import NO_OWNER

LOOK_ALIKES = ("mouse", "coaster")
ADD_ONS = ("bat", "ball")
CLASSES = ("person", "monitor", "keyboard", *LOOK_ALIKES, *ADD_ONS)

CLEARANCE = 25
"""Pixels from the edge of a ball or look-alike within which nothing hints at its label."""
BALL_COLOURS = (paint.WHITE, (255, 232, 80), (255, 170, 70))


class Pose(NamedTuple):
    """An outstretched arm: left (-1) or right (1), its angle, and how far off its ball lies."""

    side: int
    angle: float
    reach: float


# These reaches, in heights from the shoulder, put a ball about 0.75 heights from the centre of
# the person's box.
POSES = tuple(
    Pose(side, angle, reach) for side in (-1, 1) for angle, reach in ((0, 0.77), (0.7, 0.73))
)


@dataclass(frozen=True)
class Player:
    figure: Figure
    balls: tuple[Pose, ...]
    """The poses that would point at a ball."""
    pose: Pose | None
    has_bat: bool

    @property
    def ball_size(self) -> float:
        return 12 + 4 * (self.figure.height - 72) / 13

    def ball_centre(self, pose: Pose) -> Point:
        return self.figure.along_arm(*pose)


class Thing(NamedTuple):
    name: str
    box: Box
    owner: int = NO_OWNER


@dataclass(frozen=True)
class EncodedImage:
    data: bytes

    def read_bytes(self) -> bytes:
        return self.data


@gin.configurable
def generate_scenes(train: int = 600, val: int = 150, seed: int = 1) -> Dataset:
    """Desks and fields by turns. A scene depends only on the seed, its split and its place."""
    if train < 1 or val < 1:
        raise UserError("generate_scenes.train and generate_scenes.val must be at least 1.")
    splits = {
        split: tuple(_example(split, index, first_id + index, seed) for index in range(count))
        for split, count, first_id in (("train", train, 1), ("val", val, 1 + train))
    }
    categories = tuple(Category(index + 1, name) for index, name in enumerate(CLASSES))
    return Dataset("scenes", categories, splits)


def _example(split: str, index: int, image_id: int, seed: int) -> Example:
    rng = Random(f"{seed}/{split}/{index}")
    canvas, things = paint_field(rng, place_players(rng)) if index % 2 else paint_desk(rng)
    boxes = np.array([thing.box for thing in things]).round(2)
    return Example(
        id=image_id,
        file_name=f"{split}_{index:04}.png",
        source=EncodedImage(canvas.png()),
        height=HEIGHT,
        width=WIDTH,
        boxes=boxes,
        labels=np.array([CLASSES.index(thing.name) for thing in things], np.int32),
        crowd=np.zeros(len(things), bool),
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(axis=1),
        annotation_ids=tuple(10 * image_id + place for place in range(len(things))),
        masks=(None,) * len(things),
        owners=np.array([thing.owner for thing in things], np.int32),
    )


def paint_desk(rng: Random) -> tuple[Canvas, list[Thing]]:
    offsets = _look_alike_offsets(rng)
    # Look-alikes keep off the image's sides, which would show which side of the monitor they lie.
    margin = CLEARANCE + 9
    across = [0, *(right for right, _ in offsets)]
    x = rng.uniform(margin - min(across), WIDTH - margin - max(across))
    y = rng.uniform(62, 122)
    blue = rng.random() < 0.5
    canvas = paint.room(rng, desk_top=y - rng.uniform(6, 12))
    things = [
        Thing("monitor", paint.monitor(canvas, rng, (x, y), rng.uniform(45, 65), blue)),
        Thing("keyboard", paint.keyboard(canvas, rng, (x, y + rng.uniform(18, 32)))),
    ]
    for right, down in offsets:
        name = "mouse" if (right > 0) == blue else "coaster"
        things.append(Thing(name, paint.look_alike(canvas, rng, (x + right, y + down))))
    return canvas, things


def _look_alike_offsets(rng: Random) -> list[Point]:
    """Offsets from the monitor's foot. Most desks use both sides, and so hold both classes."""
    side = rng.choice((-1, 1))
    sides = rng.choices(([side], [side, -side], [side, -side, side]), weights=(1, 5, 4))[0]
    while True:
        offsets = [(side * rng.uniform(60, 92), rng.uniform(24, 58)) for side in sides]
        if all(math.dist(a, b) > 28 for a, b in permutations(offsets, 2)):
            return offsets


def place_players(rng: Random) -> list[Player]:
    """One or two people, far enough apart that each ball plainly belongs to one of them."""
    pointing = rng.choices(([True], [True, False], [True, True]), weights=(4, 3, 3))[0]
    side = rng.choice((-1, 1))
    while True:
        if len(pointing) == 1:
            places = [(rng.random(), rng.random())]
        else:  # In opposite corners.
            places = [
                (0.5 + side * way * rng.uniform(0.35, 0.5), 0.5 + way * rng.uniform(0.25, 0.5))
                for way in rng.sample((-1, 1), 2)
            ]
        players = [_player(rng, *choice) for choice in zip(pointing, places, strict=True)]
        if all(_keeps_clear(a, b) for a, b in permutations(players, 2)):
            return players


def _player(rng: Random, points: bool, place: Point) -> Player:
    """`place` runs from 0 to 1 over the part of the image in which the player fits."""
    # A shorter person's hand would come within CLEARANCE of the ball.
    height = rng.uniform(72 if points else 60, 85)
    margin = 0.85 * height + 10 if points else 48
    top, bottom = 0.6 * height + 10, HEIGHT - height / 2 - 2
    x, y = margin + place[0] * (WIDTH - 2 * margin), top + place[1] * (bottom - top)
    balls = tuple(rng.sample(POSES, rng.randint(3, 4))) if points else ()
    pose = rng.choice(balls) if points else None
    return Player(Figure(x, y, height), balls, pose, has_bat=rng.random() < 0.6)


def _keeps_clear(player: Player, other: Player) -> bool:
    """Whether `player`'s body and balls keep away from `other`, whatever the poses of the two."""
    body = other.figure
    extremes = [body.at(*offset) for offset in product((-0.36, 0, 0.36), (-0.35, -0.1, 0.4))]
    slots = [other.ball_centre(pose) for pose in POSES if other.balls]
    return abs(player.figure.x - body.x) > 85 and all(
        math.dist(player.ball_centre(pose), point) > CLEARANCE + 10
        for pose, point in product(player.balls, extremes + slots)
    )


def paint_field(rng: Random, players: list[Player]) -> tuple[Canvas, list[Thing]]:
    farthest = min(player.figure.at(0, 0.5)[1] for player in players)
    canvas = paint.field(rng, horizon=min(rng.uniform(55, 100), farthest - 15))
    colour = rng.choice(BALL_COLOURS)
    things: list[Thing] = []
    for player in players:
        owner, figure = len(things), player.figure
        arms = {side: rng.uniform(-1.25, -1.1) for side in (-1, 1)}
        free_side = rng.choice((-1, 1))
        if player.pose:
            arms[player.pose.side], free_side = player.pose.angle, -player.pose.side
        things.append(Thing("person", paint.person(canvas, rng, figure, arms)))
        if player.has_bat:
            hand = figure.along_arm(free_side, arms[free_side], paint.ARM)
            things.append(Thing("bat", paint.bat(canvas, rng, hand, free_side), owner))
        for pose in player.balls:
            box = paint.ball(canvas, player.ball_centre(pose), player.ball_size, colour)
            if pose == player.pose:
                things.append(Thing("ball", box, owner))
    return canvas, things
