"""Scores for what people wear and hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ctx_tf.data.attachments import Roles, attach
from ctx_tf.data.dataset import Category, Example
from ctx_tf.evaluation.alarms import has_verdicts, score_alarms
from ctx_tf.evaluation.coco import class_names, ignoring, match, score
from ctx_tf.evaluation.links import score_links, true_links
from ctx_tf.evaluation.precision import average_precision
from ctx_tf.evaluation.statistics import mean_defined, or_none
from ctx_tf.structures.detections import NO_OWNER, Detections


def person_scores(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    roles: Roles,
    threshold: float,
    max_detections: int,
) -> dict[str, Any]:
    """Add-on AP (Table 1), link accuracy and, with required items and verdicts, "lacks"."""
    labelled = [attach(example, categories, roles) for example in examples]
    truth = [true_links(example, categories, roles) for example in labelled]
    links = categories, labelled, detections, truth, roles, threshold
    scores = {
        "add_ons": _add_on_ap(categories, labelled, detections, roles, max_detections),
        "attached_add_ons": _add_on_ap(
            categories, attached_only(labelled), detections, roles, max_detections
        ),
        "links": score_links(*links),
        "links_above_threshold": score_links(*links, item_threshold=threshold),
    }
    if roles.required_items and has_verdicts(detections):
        scores["lacks"] = score_alarms(categories, examples, detections, roles, threshold)
    return scores


def attached_only(examples: Sequence[Example]) -> list[Example]:
    """Examples that `attach` has labelled, with every object that has no owner ignored."""
    return [ignoring(example, np.asarray(example.owners) == NO_OWNER) for example in examples]


def predictor_ap(
    categories: Sequence[Category],
    examples: Sequence[Example],
    predictions: Sequence[Detections],
    roles: Roles,
) -> dict[str, Any]:
    """The add-on predictor's boxes scored as detections, at overlaps 0.1 and 0.5 (section 4.1).

    "AP10" and "AP50" are over all add-on instances, "attached" holds the same over attached ones.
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
