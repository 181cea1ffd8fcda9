"""How often an object is linked to the right person, beside rules that use only the boxes.

A objects, P people.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.attachments import Roles, objects_named
from ctx_tf.data.dataset import Category, Example
from ctx_tf.data.nearest import Boxes, box_distances, centre_distances, nearest_within_reach
from ctx_tf.evaluation.coco import Matches, match, overlaps
from ctx_tf.evaluation.statistics import Counts, paired_bootstrap, share
from ctx_tf.structures.detections import NO_OWNER, Detections

TrueLinks = Mapping[int, Collection[int]]
"""For an image, each object's acceptable owners: none if it is unheld. Objects that are not
listed are unknown, and not scored."""

BOX_RULES: dict[str, Callable[[Boxes, Boxes], NDArray[np.floating]]] = {
    "nearest_centre": centre_distances,
    "best_iou": lambda items, people: -overlaps(items, people),
    "most_contained": lambda items, people: -overlaps(items, people, of_first=True),
    "box_distance": box_distances,
}
"""Each gives costs [A, P]. The least wins, and the nearer centre breaks a tie."""


@dataclass(frozen=True)
class _Outcome:
    """What became of one correctly detected object."""

    image: int
    held: bool
    owner_detected: bool
    right: dict[str, bool]
    """By method: "model" or a box rule."""


def true_links(example: Example, categories: Sequence[Category], roles: Roles) -> TrueLinks:
    """The links of an example that `attach` has labelled."""
    assert example.owners is not None
    return {
        item: {int(example.owners[item])} - {NO_OWNER}
        for item in objects_named(example, categories, roles.add_ons).tolist()
    }


def has_links(detections: Sequence[Detections]) -> bool:
    return any((found.attached_to != NO_OWNER).any() for found in detections)


def score_links(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    truth: Sequence[TrueLinks],
    roles: Roles,
    threshold: float,
    item_threshold: float = -np.inf,
) -> dict[str, Any]:
    """Scores the links of add-ons that were detected at IoU 0.5, with `item_threshold` or more.

    Only people who score `threshold` can own. "accuracy" is over held objects in images with two
    or more labelled people; there a box rule always picks someone. "unheld" is how often an
    object that nobody holds gets no owner although a person was detected; there the box rule
    has the distance limit of `roles`. "model" is left out if the detections have no links at all.
    """
    held, unheld = _judged(
        categories, examples, detections, truth, roles, threshold, item_threshold
    )
    model = ["model"] if has_links(detections) else []

    def shares(group: list[_Outcome], methods: list[str]) -> dict[str, Any]:
        return {m: share(sum(o.right[m] for o in group), len(group)) for m in methods}

    accuracy = shares(held, [*model, *BOX_RULES])
    best = max(BOX_RULES, key=lambda rule: accuracy[rule]["count"])
    gain = None
    if model and held:
        rule, own = _counts(held, best, len(examples)), _counts(held, "model", len(examples))
        gain = asdict(paired_bootstrap(rule.weighted, own.weighted, len(examples)))
    return {
        "accuracy": accuracy,
        "best_rule": best if held else None,
        "gain_over_best_rule": gain,
        "owner_detected": share(sum(o.owner_detected for o in held), len(held)),
        "unheld": shares(unheld, [*model, "box_distance"]),
    }


def link_counts(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    roles: Roles,
    threshold: float,
) -> dict[str, Counts]:
    """The model's "accuracy" and "unheld" by image, on examples that `attach` has labelled."""
    truth = [true_links(example, categories, roles) for example in examples]
    held, unheld = _judged(categories, examples, detections, truth, roles, threshold, -np.inf)
    groups = {"accuracy": held, "unheld": unheld}
    return {key: _counts(group, "model", len(examples)) for key, group in groups.items()}


def _judged(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    truth: Sequence[TrueLinks],
    roles: Roles,
    threshold: float,
    item_threshold: float,
) -> tuple[list[_Outcome], list[_Outcome]]:
    """The held objects and the unheld."""
    items = _found_objects(
        match(categories, examples, detections, only=roles.add_ons), item_threshold
    )
    outcomes = [
        outcome
        for i, (example, found, links) in enumerate(zip(examples, detections, truth, strict=True))
        for outcome in _outcomes(i, example, found, items[i], links, categories, roles, threshold)
    ]
    return [o for o in outcomes if o.held], [o for o in outcomes if not o.held]


def _found_objects(matches: Matches, threshold: float) -> dict[int, dict[int, int]]:
    """By image, the detection that found each object."""
    kept = matches.right[0] & (matches.score >= threshold)
    found: dict[int, dict[int, int]] = defaultdict(dict)
    for image, item, index in (
        np.stack([matches.image, matches.found[0], matches.index]).T[kept].tolist()
    ):
        found[image][item] = index
    return found


def _outcomes(
    image: int,
    example: Example,
    found: Detections,
    items: dict[int, int],
    links: TrueLinks,
    categories: Sequence[Category],
    roles: Roles,
    threshold: float,
) -> Iterator[_Outcome]:
    add_ons = objects_named(example, categories, roles.add_ons).tolist()
    scored = [item for item in add_ons if item in items and item in links]
    if not scored:
        return
    person_ids = {category.id for category in categories if category.name == roles.person}
    shown = np.flatnonzero(found.scores >= threshold).tolist()
    people = [d for d in shown if found.category_ids[d] in person_ids]
    labelled = objects_named(example, categories, [roles.person])
    who_is = identities(found.boxes[people], example.boxes, labelled)
    for item in scored:
        boxes = found.boxes[items[item], None], found.boxes[people]
        linked = found.attached_to[items[item]]
        if links[item] and len(labelled) >= 2:
            owners = {people[p] for p, who in enumerate(who_is) if who in links[item]}
            right = {
                name: bool(owners)
                and people[nearest_within_reach(rule(*boxes), *boxes, np.inf)[0]] in owners
                for name, rule in BOX_RULES.items()
            }
            yield _Outcome(image, True, bool(owners), {"model": linked in owners, **right})
        elif not links[item] and people:
            limit = roles.limit(categories[example.labels[item]].name)
            by_box = nearest_within_reach(box_distances(*boxes), *boxes, limit)[0]
            right = {"model": linked not in people, "box_distance": by_box == NO_OWNER}
            yield _Outcome(image, False, False, right)


def identities(
    detected: Boxes, objects: Boxes, people: NDArray[np.intp], iou: float = 0.5
) -> list[int]:
    """The labelled person whom each detected one overlaps most, by `iou` at least, or NO_OWNER."""
    if not len(people):
        return [NO_OWNER] * len(detected)
    ious = overlaps(detected, objects[people])
    return np.where(ious.max(axis=1) >= iou, people[ious.argmax(axis=1)], NO_OWNER).tolist()


def _counts(outcomes: list[_Outcome], method: str, images: int) -> Counts:
    image = np.array([outcome.image for outcome in outcomes], int)
    right = np.bincount(image, [outcome.right[method] for outcome in outcomes], images)
    return Counts(right, np.bincount(image, minlength=images))
