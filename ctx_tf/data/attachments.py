"""Which person wears or holds each object, as a label (eq. 1).

A objects, P people. Boxes are (x1, y1, x2, y2).
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.dataset import NO_OWNER, Category, Example
from ctx_tf.data.masks import Mask, read_mask
from ctx_tf.errors import UserError

logger = logging.getLogger(__name__)

MAX_DISTANCE = 0.15
PAPER_ADD_ONS = (
    "backpack", "umbrella", "handbag", "tie", "suitcase", "skis", "snowboard", "sports ball",
    "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "wine glass",
    "cell phone",
)  # fmt: skip
_SURVEYED_IMAGES = 5000

Boxes = NDArray[np.floating]


@dataclass(frozen=True)
class Roles:
    """Which class owns and which are owned, by the dataset's exact names."""

    person: str
    add_ons: tuple[str, ...]
    required_items: tuple[str, ...] = ()
    """The add-ons that every person should have."""
    max_distance: float | None = MAX_DISTANCE
    """The widest gap between an object and its owner, in units of the square root of the area of
    the owner's box. None is the paper's rule: any object has an owner if the image has a person."""


def choose_roles(
    categories: Sequence[Category],
    examples: Sequence[Example],
    person: str = "person",
    add_ons: Sequence[str] | None = None,
    required_items: Sequence[str] = (),
    max_distance: float | None = MAX_DISTANCE,
) -> Roles:
    """Finds the named classes regardless of case, and picks add-ons where none are given."""
    names = [category.name for category in categories]
    person = _exact_name(person, names, "person class")
    required = _exact_names(required_items, names, "required item")
    if add_ons is None:
        chosen = _likely_add_ons(categories, examples, person)
    else:
        chosen = _exact_names(add_ons, names, "add-on")
    chosen = tuple(dict.fromkeys(chosen + required))
    if person in chosen:
        raise UserError(f'"{person}" cannot be both the person class and an add-on.')
    if not chosen:
        raise UserError(
            f'Found no class that is usually worn or held by a "{person}". '
            f"Name the add-ons yourself, from: {', '.join(names)}."
        )
    if max_distance is not None and not max_distance >= 0:
        raise UserError(f"max_distance must be None or at least 0, not {max_distance}.")
    logger.info('Add-ons of "%s": %s.', person, ", ".join(chosen))
    return Roles(person, chosen, required, max_distance)


def attach(example: Example, categories: Sequence[Category], roles: Roles) -> Example:
    """The example with an owner, or NO_OWNER, for each add-on.

    Links that the annotations state are kept. Otherwise the owner is the nearest person by eq. 1
    among those within `roles.max_distance`. Crowd regions neither own nor are owned.
    """
    people = objects_named(example, categories, [roles.person])
    items = objects_named(example, categories, roles.add_ons)
    owners = np.full(len(example.labels), NO_OWNER, np.int32)
    if example.owners is not None:
        stated = items[np.isin(example.owners[items], people)]
        owners[stated] = example.owners[stated]
    elif len(people) and len(items):
        nearest = _nearest_people(example, items, people, roles.max_distance)
        owners[items] = np.where(nearest == NO_OWNER, NO_OWNER, people[nearest])
    return replace(example, owners=owners)


def objects_named(
    example: Example, categories: Sequence[Category], names: Sequence[str]
) -> NDArray[np.intp]:
    """Indices of the example's objects of these classes, crowd regions apart."""
    wanted = np.array([category.name in names for category in categories], bool)
    return np.flatnonzero(wanted[example.labels] & ~example.crowd)


def box_distances(items: Boxes, people: Boxes) -> NDArray[np.floating]:
    """[A, P] eq. 1 on boxes: how far the object's farthest corner is from the person's box."""
    overhang = np.maximum(people[:, :2] - items[:, None, :2], items[:, None, 2:] - people[:, 2:])
    return np.linalg.norm(overhang.clip(0), axis=-1)


def centre_distances(items: Boxes, people: Boxes) -> NDArray[np.floating]:
    """[A, P] between the boxes' centres."""
    offsets = items[:, None] - people
    return np.linalg.norm(offsets[..., :2] + offsets[..., 2:], axis=-1) / 2


def nearest_within_reach(
    costs: NDArray[np.floating], items: Boxes, people: Boxes, max_distance: float | None
) -> NDArray[np.intp]:
    """[A] the person of least cost [A, P] among those whose box is near enough, or NO_OWNER.

    Of equal costs, as for an object inside two boxes, the nearer centre wins.
    """
    if not len(people):
        return np.full(len(items), NO_OWNER)
    apart = np.maximum(people[:, :2] - items[:, None, 2:], items[:, None, :2] - people[:, 2:])
    near = np.linalg.norm(apart.clip(0), axis=-1) <= _reach(people, max_distance)
    best = np.lexsort((centre_distances(items, people), costs, ~near))[:, 0]
    return np.where(near.any(axis=1), best, NO_OWNER)


def _reach(people: Boxes, max_distance: float | None) -> NDArray[np.floating]:
    if max_distance is None:
        return np.full(len(people), np.inf)
    return max_distance * _sizes(people)


def _sizes(boxes: Boxes) -> NDArray[np.floating]:
    return np.sqrt(np.prod(boxes[:, 2:] - boxes[:, :2], axis=1))


def _nearest_people(
    example: Example, items: NDArray[np.intp], people: NDArray[np.intp], max_distance: float | None
) -> NDArray[np.intp]:
    """[A] indices into `people`. Boxes decide wherever a missing mask might change the answer."""
    item_boxes, person_boxes = example.boxes[items], example.boxes[people]
    by_box = box_distances(item_boxes, person_boxes)
    nearest = nearest_within_reach(by_box, item_boxes, person_boxes, max_distance)
    reach = _reach(person_boxes, max_distance)
    person_masks = [read_mask(example, person) for person in people]
    unmasked = np.array([mask is None for mask in person_masks])
    for a, item in enumerate(items):
        if mask := read_mask(example, item):
            owner, distance = _nearest_mask(mask, person_masks, reach)
            rivals = unmasked & (by_box[a] <= distance)
            rival = nearest_within_reach(
                by_box[a, None, rivals], item_boxes[a, None], person_boxes[rivals], max_distance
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


def _likely_add_ons(
    categories: Sequence[Category], examples: Sequence[Example], person: str
) -> tuple[str, ...]:
    """The classes with stated links; else the paper's, on COCO; else those mostly on a person."""
    names = [category.name for category in categories]
    stated = {
        names[label]
        for e in examples
        if e.owners is not None
        for label in e.labels[np.isin(e.owners, objects_named(e, categories, [person]))]
    }
    papers = {
        name for name in names if _plain(name) in PAPER_ADD_ONS and _plain(person) == "person"
    }
    if stated:
        chosen = stated
    elif len(papers) > len(PAPER_ADD_ONS) / 2:
        chosen = papers
    else:
        chosen = papers | _mostly_on_people(categories, examples, person)
    return tuple(name for name in names if name in chosen and name != person)


def _mostly_on_people(
    categories: Sequence[Category], examples: Sequence[Example], person: str
) -> set[str]:
    """Classes of which most objects touch a person who is larger than they are."""
    on_people, totals = np.zeros((2, len(categories)))
    for example in examples[:: len(examples) // _SURVEYED_IMAGES + 1]:
        boxes, labels = example.boxes[~example.crowd], example.labels[~example.crowd]
        people = example.boxes[objects_named(example, categories, [person])]
        np.add.at(totals, labels, 1)
        if len(people):
            owners = nearest_within_reach(box_distances(boxes, people), boxes, people, MAX_DISTANCE)
            smaller = _sizes(boxes) < _sizes(people)[owners]
            np.add.at(on_people, labels, (owners != NO_OWNER) & smaller)
    return {categories[k].name for k in np.flatnonzero(on_people > totals / 2).tolist()}


def _exact_names(wanted: Sequence[str], names: list[str], role: str) -> tuple[str, ...]:
    listed = [wanted] if isinstance(wanted, str) else wanted
    return tuple(dict.fromkeys(_exact_name(name, names, role) for name in listed))


def _exact_name(wanted: str, names: list[str], role: str) -> str:
    alike = [wanted] if wanted in names else [n for n in names if _plain(n) == _plain(wanted)]
    if len(alike) != 1:
        raise UserError(
            f'The {role} "{wanted}" is not one of the data\'s classes. '
            f"Set it to one of: {', '.join(alike or names)}."
        )
    return alike[0]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", str(name)).strip().casefold()
