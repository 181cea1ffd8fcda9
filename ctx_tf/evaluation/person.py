"""Scores for what people wear and hold. Examples here are ones that `attach` has labelled."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ctx_tf.data.attachments import Roles, attach, objects_named
from ctx_tf.data.dataset import Category, Example
from ctx_tf.evaluation.coco import UNMATCHED, class_names, ignoring, match, score
from ctx_tf.evaluation.links import has_links, score_links, true_links
from ctx_tf.evaluation.precision import average_precision
from ctx_tf.evaluation.statistics import mean_defined, or_none, share
from ctx_tf.structures.detections import NO_OWNER, Detections


def person_scores(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    roles: Roles,
    threshold: float,
    max_detections: int = 100,
) -> dict[str, Any]:
    """Add-on AP (Table 1), link accuracy and, with required items and links, "lacks"."""
    truth = [true_links(example, categories, roles) for example in examples]
    links = categories, examples, detections, truth, roles, threshold
    scores = {
        "add_ons": _add_on_ap(categories, examples, detections, roles, max_detections),
        "attached_add_ons": _add_on_ap(
            categories, attached_only(examples), detections, roles, max_detections
        ),
        "links": score_links(*links),
        "links_above_threshold": score_links(*links, item_threshold=threshold),
    }
    if roles.required_items and has_links(detections):
        scores["lacks"] = score_lacks(categories, examples, detections, roles, threshold)
    return scores


def attached_only(examples: Sequence[Example]) -> list[Example]:
    """The examples with every object that has no owner ignored."""
    return [ignoring(example, np.asarray(example.owners) == NO_OWNER) for example in examples]


def predictor_ap(
    categories: Sequence[Category],
    examples: Sequence[Example],
    predictions: Sequence[Detections],
    roles: Roles,
) -> dict[str, Any]:
    """The add-on predictor's boxes scored as detections, at overlaps 0.1 and 0.5 (section 4.1).

    "AP10" and "AP50" are over all add-on instances, "attached" holds the same over attached ones.
    The examples need not be labelled by `attach`.
    """
    named = _add_on_labels(categories, roles)
    labels = list(named.values())

    def scores(truth: Sequence[Example]) -> dict[str, Any]:
        loose, strict = average_precision(match(categories, truth, predictions, (0.1, 0.5)))
        return {
            "AP10": or_none(mean_defined(loose[labels])),
            "AP50": or_none(mean_defined(strict[labels])),
            "per_class": {
                name: {"AP10": or_none(loose[k]), "AP50": or_none(strict[k])}
                for name, k in named.items()
            },
        }

    attached = attached_only([attach(example, categories, roles) for example in examples])
    return {**scores(examples), "attached": scores(attached)}


def score_lacks(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    roles: Roles,
    threshold: float,
) -> dict[str, Any]:
    """For each required item, the precision and recall of saying that a person lacks it.

    An alarm is right if it is about a labelled person (IoU 0.5) who owns no such item. So a false
    person costs precision, and a missed person costs recall. "labelled_precision" leaves out the
    alarms about nobody, for data in which not everyone is labelled.
    """
    shown = [found.above(threshold) for found in detections]
    matches = match(categories, examples, shown, only=[roles.person])
    rows = np.stack([matches.image, matches.index, matches.found[0]]).T
    people = rows[~matches.ignored[0]].tolist()
    alarms = [(i, who, lacks(shown[i], index, roles)) for i, index, who in people]
    scores = {}
    for item in roles.required_items:
        lacking = {
            (i, who)
            for i, example in enumerate(examples)
            for who in _people_without(item, example, categories, roles)
        }
        raised = [(i, who) for i, who, missing in alarms if item in missing]
        right = len(lacking.intersection(raised))
        scores[item] = {
            "precision": share(right, len(raised)),
            "labelled_precision": share(right, sum(who != UNMATCHED for _, who in raised)),
            "recall": share(right, len(lacking)),
        }
    return scores


def _people_without(
    item: str, example: Example, categories: Sequence[Category], roles: Roles
) -> list[int]:
    assert example.owners is not None
    owners = example.owners[objects_named(example, categories, [item])]
    return np.setdiff1d(objects_named(example, categories, [roles.person]), owners).tolist()


def _add_on_labels(categories: Sequence[Category], roles: Roles) -> dict[str, int]:
    names = class_names(categories)
    return {names[k]: k for k, c in enumerate(categories) if c.name in roles.add_ons}


def _add_on_ap(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    roles: Roles,
    max_detections: int,
) -> dict[str, Any]:
    by_class = score(categories, examples, detections, max_detections)["per_class"]
    own = {name: by_class[name] for name in _add_on_labels(categories, roles)}
    means = {
        key: or_none(mean_defined(np.array([scores[key] for scores in own.values()], float)))
        for key in ("AP", "AP50", "AP50s")
    }
    return {**means, "per_class": own}


def lacks(found: Detections, person: int, roles: Roles) -> list[str]:
    """The required items of which none is linked to this person."""
    has = {found.names[item] for item in np.flatnonzero(found.attached_to == person)}
    return [name for name in roles.required_items if name not in has]
