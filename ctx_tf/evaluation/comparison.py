"""Where one detector beats another, and whether by more than noise (Tables 1-7, Figs. 5 and 6).

B resamples, C classes. Lists with an entry for each run have the baseline first.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.attachments import attach
from ctx_tf.data.dataset import Example
from ctx_tf.data.results import to_xywh
from ctx_tf.evaluation.alarms import alarm_counts, has_verdicts
from ctx_tf.evaluation.coco import IOUS, Matches, class_names, match
from ctx_tf.evaluation.diagnosis import diagnose
from ctx_tf.evaluation.links import has_links, link_counts
from ctx_tf.evaluation.outputs import percent
from ctx_tf.evaluation.person import attached_only
from ctx_tf.evaluation.precision import weighted_average_precision
from ctx_tf.evaluation.runs import Runs
from ctx_tf.evaluation.statistics import (
    CONFIDENCE,
    RESAMPLES,
    Counts,
    difference,
    mean_defined,
    or_none,
    paired_t_test,
    resample,
)
from ctx_tf.evaluation.threshold import choose_threshold

MIN_IMAGES = 10
"""Resampling fewer images than this gives intervals that are far too narrow to judge by."""
LISTED_OBJECTS = 12
_TITLES = {
    "accuracy": "Right owner among several people",
    "unheld": "Unheld objects given no owner",
    "f1": "F1",
    "precision": "precision",
    "recall": "recall",
    "labelled_f1": "F1 on labelled people",
    "violators_told_has": "violators told has",
    "told_unsure": "people told unsure",
}
_LOWER_IS_BETTER = "violators_told_has", "told_unsure"

Json = dict[str, Any]


@dataclass(frozen=True, eq=False)
class _Scored:
    """One run on one kind of object."""

    matches: Matches
    by_class: dict[str, NDArray[np.float64]]
    """For "AP50" and "AP", [1 + B, C] as the rows of `resample`."""


def compare(runs: Runs, resamples: int = RESAMPLES) -> Json:
    """The contents of report.json."""
    categories, roles, names = runs.categories, runs.roles, list(runs.detections)
    weights = resample(len(runs.examples), resamples)

    def scored(
        examples: Sequence[Example], size: str = "", only: Sequence[str] | None = None
    ) -> list[_Scored]:
        return [
            _score(
                match(categories, examples, found, IOUS, size, runs.max_detections, only), weights
            )
            for found in runs.detections.values()
        ]

    plain, small, labels = scored(runs.examples), scored(runs.examples, "s"), range(len(categories))
    groups = [_row("All classes", plain, labels), _row("Small objects", small, labels)]
    if roles:
        add_ons = [k for k in labels if categories[k].name in roles.add_ons]
        attached = attached_only([attach(e, categories, roles) for e in runs.examples])
        groups += [
            _row("Add-ons", plain, add_ons),
            _row("Attached add-ons", scored(attached, only=roles.add_ons), add_ons),
            _row("Small add-ons", small, add_ons),
        ]
    families = defaultdict(list)
    for k in labels:
        families[categories[k].supercategory].append(k)
    matches = [run.matches for run in plain]
    thresholds = [
        runs.thresholds[name] if name in runs.thresholds else choose_threshold(own)[0]
        for name, own in zip(names, matches, strict=True)
    ]
    return {
        "runs": names,
        "images": len(runs.examples),
        "left_out": runs.left_out,
        "thresholds": thresholds,
        "resamples": resamples,
        "confidence": CONFIDENCE,
        "min_images": MIN_IMAGES,
        "roles": roles and asdict(roles),
        "verdicts": [
            _verdict(name, names[0], cell, groups[0]["images"])
            for name, cell in zip(names[1:], groups[0]["AP50"][1:], strict=True)
        ],
        "groups": groups,
        **_people_rows(runs, thresholds, weights),
        "supercategories": [_row(name, plain, own) for name, own in families.items() if name],
        "classes": [
            {**_row(name, plain, [k]), "supercategory": categories[k].supercategory}
            for k, name in enumerate(class_names(categories))
        ],
        "errors": [
            diagnose(categories, runs.examples, found, own)
            for found, own in zip(runs.detections.values(), matches, strict=True)
        ],
        "changes": [_changes(runs, matches[0], own) for own in matches[1:]],
    }


def _score(matches: Matches, weights: NDArray[np.float32]) -> _Scored:
    ap = weighted_average_precision(matches, weights)
    return _Scored(matches, {"AP50": ap[:, 0].copy(), "AP": ap.mean(axis=1)})


def _row(name: str, runs: list[_Scored], labels: Sequence[int]) -> Json:
    """Each run's mean AP50 and AP over some classes, and how these differ from the baseline's."""
    objects = runs[0].matches.objects[:, labels]
    images, present = int(objects.any(axis=1).sum()), objects.any(axis=0)
    row: Json = {"name": name, "objects": int(objects.sum()), "images": images}
    for key in ("AP50", "AP"):
        baseline, *others = (run.by_class[key][:, labels] for run in runs)
        row[key] = [{"value": or_none(mean_defined(baseline[0]))}]
        for other in others:
            gain = difference(mean_defined(baseline), mean_defined(other))
            row[key].append(
                {
                    "value": or_none(mean_defined(other[0])),
                    "gain": gain.value,
                    "interval": gain.interval,
                    "beyond_noise": gain.is_clear and images >= MIN_IMAGES,
                    "p": paired_t_test(baseline[0, present], other[0, present]),
                }
            )
    return row


def _people_rows(runs: Runs, thresholds: list[float], weights: NDArray[np.float32]) -> Json:
    """The rows "links" and "alarms", with each run at its own threshold."""
    categories, roles = runs.categories, runs.roles
    if roles is None:
        return {"links": [], "alarms": []}
    labelled = [attach(example, categories, roles) for example in runs.examples]
    each = list(zip(runs.detections.values(), thresholds, strict=True))
    links = [
        link_counts(categories, labelled, found, roles, threshold) if has_links(found) else {}
        for found, threshold in each
    ]
    alarms = [
        alarm_counts(categories, runs.examples, found, roles, threshold)
        if roles.required_items and has_verdicts(found)
        else {}
        for found, threshold in each
    ]

    def rows(by_run: list[dict[str, Counts]], item: str | None = None) -> list[Json]:
        return [
            {
                "name": f"Lacks {item}: {title}" if item else title,
                "item": item,
                "key": key,
                "lower_is_better": key in _LOWER_IS_BETTER,
                "scores": _cells([own.get(key) for own in by_run], weights),
            }
            for key, title in _TITLES.items()
            if any(key in own for own in by_run)
        ]

    by_item = (rows([own.get(item, {}) for own in alarms], item) for item in roles.required_items)
    return {"links": rows(links), "alarms": [row for own in by_item for row in own]}


def _cells(by_run: list[Counts | None], weights: NDArray[np.float32]) -> list[Json]:
    """Each run's figure with its own interval, and its gain over the baseline's."""
    values = [own.weighted(weights) if own else np.full(len(weights), np.nan) for own in by_run]
    images = min((np.count_nonzero(own.of) for own in by_run if own), default=0)
    return [
        {
            "value": or_none(own[0]),
            "value_interval": difference(np.zeros_like(own), own).interval,
            "gain": gain.value,
            "interval": gain.interval,
            "beyond_noise": bool(gain.is_clear and images >= MIN_IMAGES),
        }
        for own in values
        for gain in [difference(values[0], own)]
    ]


def summary(report: Json) -> str:
    """A few lines for the terminal."""
    lines = list(report["verdicts"])
    if report["left_out"]:
        lines.append(f"On the {report['images']} images that every run was scored on.")
    for row in report["links"] + [row for row in report["alarms"] if row["key"] == "f1"]:
        cells = [f"{report['runs'][0]} {percent(row['scores'][0]['value'])}"]
        for name, cell in zip(report["runs"][1:], row["scores"][1:], strict=True):
            ends = " to ".join(f"{100 * end:+.1f}" for end in cell["interval"] or ())
            cells.append(f"{name} {percent(cell['value'])}" + (ends and f" (gain {ends})"))
        lines.append(f"{row['name']}: {', '.join(cells)}")
    return "\n".join(lines)


def _verdict(name: str, baseline: str, cell: Json, images: int) -> str:
    if cell["gain"] is None:
        return f"There are no labelled objects on which to compare {name} with {baseline}."
    gain, (low, high) = 100 * cell["gain"], (100 * end for end in cell["interval"])
    if gain == low == high == 0:
        return f"{name} has the same AP50 as {baseline}: there is no difference."
    claim = (
        f"{name} is {abs(gain):.1f} points of AP50 {'above' if gain >= 0 else 'below'} {baseline}"
    )
    if images < MIN_IMAGES:
        return f"{claim}, but {images} image(s) with objects are too few to tell that from noise."
    size = "more than" if cell["beyond_noise"] else "within"
    return (
        f"{claim}, which is {size} the noise from the choice of images "
        f"({CONFIDENCE:.0%} interval {low:+.1f} to {high:+.1f})."
    )


def _changes(runs: Runs, baseline: Matches, other: Matches) -> Json:
    """The objects that one run finds and the other misses, each at its own best-F1 threshold."""
    thresholds = [choose_threshold(baseline)[0], choose_threshold(other)[0]]
    scores = [_object_scores(baseline), _object_scores(other)]
    before, after = (
        {place for place, score in own.items() if score >= threshold}
        for own, threshold in zip(scores, thresholds, strict=True)
    )
    return {
        "thresholds": thresholds,
        "found": _listed(runs, after - before, scores),
        "missed": _listed(runs, before - after, scores),
    }


def _object_scores(matches: Matches) -> dict[tuple[int, int], float]:
    """By (image, object), the score of the detection that found it at IoU 0.5."""
    right = matches.right[0]
    places = zip(matches.image[right].tolist(), matches.found[0, right].tolist(), strict=True)
    return dict(zip(places, matches.score[right].tolist(), strict=True))


def _listed(
    runs: Runs, places: set[tuple[int, int]], scores: list[dict[tuple[int, int], float]]
) -> Json:
    """The count, and the objects whose scores differ most, taking the classes in turn."""
    turns: Counter[int] = Counter()
    ranked: list[tuple[int, int, int, int]] = []
    for i, g in sorted(places, key=lambda p: (-abs(scores[1].get(p, 0) - scores[0].get(p, 0)), p)):
        label = runs.examples[i].labels[g]
        turns[label] += 1
        ranked.append((turns[label], len(ranked), i, g))
    objects = [
        {
            "image_id": runs.examples[i].id,
            "file_name": runs.examples[i].file_name,
            "annotation_id": runs.examples[i].annotation_ids[g],
            "category": runs.categories[runs.examples[i].labels[g]].name,
            "bbox": to_xywh(runs.examples[i].boxes[g])[0].tolist(),
            "scores": [own.get((i, g)) for own in scores],
        }
        for _, _, i, g in sorted(ranked)[:LISTED_OBJECTS]
    ]
    return {"count": len(places), "objects": objects}
