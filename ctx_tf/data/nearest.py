"""The person nearest to each object (eq. 1), among those within reach of it.

A objects, P people. Boxes are (x1, y1, x2, y2). A limit is the widest gap between an object and its
person, in units of the square root of the area of that person's box. It is one number or one for
each object, and infinite for no limit.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctx_tf.data.dataset import Example
from ctx_tf.data.masks import Mask, read_mask
from ctx_tf.structures.detections import NO_OWNER

Boxes = NDArray[np.floating]


def box_distances(items: Boxes, people: Boxes) -> NDArray[np.floating]:
    """[A, P] eq. 1 on boxes: how far the object's farthest corner is from the person's box."""
    overhang = np.maximum(people[:, :2] - items[:, None, :2], items[:, None, 2:] - people[:, 2:])
    return np.linalg.norm(overhang.clip(0), axis=-1)


def centre_distances(items: Boxes, people: Boxes) -> NDArray[np.floating]:
    """[A, P] between the boxes' centres."""
    offsets = items[:, None] - people
    return np.linalg.norm(offsets[..., :2] + offsets[..., 2:], axis=-1) / 2


def nearest_within_reach(
    costs: NDArray[np.floating], items: Boxes, people: Boxes, limits: ArrayLike
) -> NDArray[np.intp]:
    """[A] the person of least cost [A, P] among those whose box is near enough, or NO_OWNER.

    Of equal costs, as for an object inside two boxes, the nearer centre wins.
    """
    if not len(people):
        return np.full(len(items), NO_OWNER)
    apart = np.maximum(people[:, :2] - items[:, None, 2:], items[:, None, :2] - people[:, 2:])
    near = np.linalg.norm(apart.clip(0), axis=-1) <= _reach(people, limits)
    best = np.lexsort((centre_distances(items, people), costs, ~near))[:, 0]
    return np.where(near.any(axis=1), best, NO_OWNER)


def _reach(people: Boxes, limits: ArrayLike) -> NDArray[np.floating]:
    """[A, P] or [1, P] in pixels."""
    limits = np.reshape(limits, (-1, 1))
    # A detected box may be empty, and no limit times no size is undefined.
    return limits * np.where(np.isinf(limits), 1.0, sizes(people))


def sizes(boxes: Boxes) -> NDArray[np.floating]:
    return np.sqrt(np.prod(boxes[:, 2:] - boxes[:, :2], axis=1))


def nearest_people(
    example: Example, items: NDArray[np.intp], people: NDArray[np.intp], limits: list[float]
) -> NDArray[np.intp]:
    """[A] indices into `people`. Boxes decide wherever a missing mask might change the answer."""
    item_boxes, person_boxes = example.boxes[items], example.boxes[people]
    by_box = box_distances(item_boxes, person_boxes)
    nearest = nearest_within_reach(by_box, item_boxes, person_boxes, limits)
    reach = _reach(person_boxes, limits)
    person_masks = [read_mask(example, person) for person in people]
    unmasked = np.array([mask is None for mask in person_masks])
    for a, item in enumerate(items):
        if mask := read_mask(example, item):
            owner, distance = _nearest_mask(mask, person_masks, reach[a])
            rivals = unmasked & (by_box[a] <= distance)
            rival = nearest_within_reach(
                by_box[a, None, rivals], item_boxes[a, None], person_boxes[rivals], limits[a]
            )
            if rival[0] == NO_OWNER:
                nearest[a] = owner
    return nearest


def _nearest_mask(
    item: Mask, people: list[Mask | None], reach: NDArray[np.floating]
) -> tuple[int, float]:
    """Eq. 1. People are tried in order of a lower bound, so that most are never decoded."""
    owner, least = NO_OWNER, np.inf
    bounds = [(item.overhang(mask), p, mask) for p, mask in enumerate(people) if mask]
    for bound, p, person in sorted(bounds):
        if bound >= least:
            break
        if item.is_within(reach[p], person) and (distance := item.distance_to(person)) < least:
            owner, least = p, distance
    return owner, least
