"""How well verdicts tell who lacks an item. I images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.attachments import Roles, attach, objects_named
from ctx_tf.data.class_pairs import absence_pairs
from ctx_tf.data.dataset import Category, Example
from ctx_tf.data.names import find_class
from ctx_tf.evaluation.coco import UNMATCHED, match
from ctx_tf.evaluation.links import has_links, identities
from ctx_tf.evaluation.statistics import Counts, ratio_with_interval, share
from ctx_tf.structures.detections import NO_OWNER, Detections, Verdict

SAME_PERSON_IOU = 0.3
"""A second or partial box that overlaps a labelled person this much is about that person."""


def has_verdicts(detections: Sequence[Detections]) -> bool:
    """Whether they have their own, or links to take them from."""
    return has_links(detections) or any(found.verdicts for found in detections)


def score_alarms(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    roles: Roles,
    threshold: float,
) -> dict[str, Any]:
    """For each required item, the figures of `alarm_counts` with their intervals."""
    absent = _absence_classes(categories, roles)
    return {
        item: {
            **{
                key: ratio_with_interval(own) if key.endswith("f1") else share(*map(np.sum, own))
                for key, own in counts.items()
            },
            "absence_class": absent.get(item),
        }
        for item, counts in alarm_counts(categories, examples, detections, roles, threshold).items()
    }


def alarm_counts(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    roles: Roles,
    threshold: float,
) -> dict[str, dict[str, Counts]]:
    """By required item and figure, each image's counts. The examples are as they were read.

    The first alarm on a person who lacks the item is right. A repeat, or an alarm on one who has
    it, is false. An alarm about nobody is false too, except in the "labelled" figures.
    """
    absent = _absence_classes(categories, roles)
    marks = [absent[item] for item in roles.required_items if item in absent]
    roles = replace(roles, add_ons=(*roles.add_ons, *marks))
    examples = [attach(example, categories, roles) for example in examples]
    shown = [found.above(threshold) for found in detections]
    people = _people(categories, examples, shown, roles)
    counts = {}
    for item in roles.required_items:
        rows = [
            _tally(_truth(example, categories, roles, item, absent.get(item)), own, verdicts)
            for example, found, own in zip(examples, shown, people, strict=True)
            for verdicts in [_verdicts(found, item)]
        ]
        right, false, stray, violators, cleared, unsure, judged = np.reshape(rows, (-1, 7)).T
        counts[item] = {
            "precision": Counts(right, right + false + stray),
            "labelled_precision": Counts(right, right + false),
            "recall": Counts(right, violators),
            "f1": Counts(2 * right, right + false + stray + violators),
            "labelled_f1": Counts(2 * right, right + false + violators),
            "violators_told_has": Counts(cleared, violators),
            "told_unsure": Counts(unsure, judged),
        }
    return counts


def labelled_chances(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    roles: Roles,
) -> tuple[NDArray[np.floating], NDArray[np.bool_]]:
    """`p_lacks` for each item and detected person whom the labels settle, and the truth."""
    examples = [attach(example, categories, roles) for example in examples]
    people = _people(categories, examples, detections, roles)
    pairs = [
        (chances[d], lacks[who])
        for example, found, own in zip(examples, detections, people, strict=True)
        for item, chances in found.p_lacks.items()
        for lacks in [_truth(example, categories, roles, item, roles.absence_classes.get(item))]
        for d, who in own.items()
        if who in lacks
    ]
    chances, truth = np.reshape(pairs, (-1, 2)).T
    return chances, truth > 0


def _absence_classes(categories: Sequence[Category], roles: Roles) -> dict[str, str]:
    """The labels say who lacks an item, whether or not the model knows their class for it."""
    return {**absence_pairs([category.name for category in categories]), **roles.absence_classes}


def _people(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    roles: Roles,
) -> list[dict[int, int]]:
    """For each image, best first, the labelled person whom each detected one is, or NO_OWNER."""
    matches = match(categories, examples, detections, only=[roles.person])
    rows = np.stack([matches.image, matches.index, matches.found[0]]).T[~matches.ignored[0]]
    people: list[dict[int, int]] = [{} for _ in examples]
    for i, d, who in rows.tolist():
        if who == UNMATCHED:
            labelled = objects_named(examples[i], categories, [roles.person])
            box = detections[i].boxes[d, None]
            [who] = identities(box, examples[i].boxes, labelled, SAME_PERSON_IOU)
        people[i][d] = who
    return people


def _truth(
    example: Example, categories: Sequence[Category], roles: Roles, item: str, absence: str | None
) -> dict[int, bool]:
    """Whether each person lacks the item. One with both it and its absence, or neither, is out."""

    def owners(name: str) -> set[int]:
        return set(np.asarray(example.owners)[objects_named(example, categories, [name])].tolist())

    people, having = set(objects_named(example, categories, [roles.person]).tolist()), owners(item)
    lacking = owners(absence) if absence else people - having
    return {who: who in lacking for who in people & (having ^ lacking)}


def _verdicts(found: Detections, item: str) -> NDArray[np.integer]:
    """Without verdicts of its own, a person has the items that are linked to them."""
    judged = list(found.verdicts)
    if places := find_class(item, judged):
        return found.verdicts[judged[places[0]]]
    owners = found.attached_to[[name == item for name in found.names]]
    return np.where(np.isin(np.arange(len(found)), owners), Verdict.HAS, Verdict.LACKS)


def _tally(
    lacks: dict[int, bool], people: dict[int, int], verdicts: NDArray[np.integer]
) -> list[int]:
    alarms = [who for d, who in people.items() if verdicts[d] == Verdict.LACKS]
    violators = {who for who in lacks if lacks[who]}
    right = len(violators.intersection(alarms))
    best = {who: verdicts[d] for d, who in reversed(people.items()) if who in lacks}
    told = best | {who: Verdict.LACKS for who in alarms if who in lacks}
    return [
        right,
        sum(who in lacks for who in alarms) - right,
        alarms.count(NO_OWNER),
        len(violators),
        sum(told.get(who) == Verdict.HAS for who in violators),
        sum(verdict == Verdict.UNSURE for verdict in told.values()),
        len(lacks),
    ]
