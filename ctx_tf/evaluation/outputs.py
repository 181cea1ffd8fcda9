"""All scores of a set of detections, and the folder that holds them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ctx_tf.data.attachments import Roles, known_roles
from ctx_tf.data.coco_writer import to_coco
from ctx_tf.data.dataset import Category, Example
from ctx_tf.data.results import to_rows, to_xywh
from ctx_tf.evaluation.coco import MAX_DETECTIONS, score
from ctx_tf.evaluation.person import person_scores
from ctx_tf.evaluation.statistics import CONFIDENCE, Share
from ctx_tf.files import OutputFolder, PathLike
from ctx_tf.structures.detections import Detections

METRICS, DETECTIONS, DATASET = "metrics.json", "detections.json", "dataset.json"
IMAGE_PATHS = "image_paths.json"
"""For each image of dataset.json its file, or null where it is not a file of its own."""
SUBMISSION = "results.json"


def evaluate(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    *,
    roles: Roles | None = None,
    threshold: float = 0.5,
    max_detections: int = MAX_DETECTIONS,
) -> dict[str, Any]:
    """The contents of metrics.json: the COCO scores and, with `roles`, those about people.

    Detections are matched to classes by category id. Roles of classes that `categories` lacks,
    as a model trained on other data may have, are left out.
    """
    roles = roles and known_roles(roles, categories)
    metrics = {
        **score(categories, examples, detections, max_detections),
        "images": len(examples),
        "objects": sum(len(example.labels) for example in examples),
        "threshold": float(threshold),
        "max_detections": max_detections,
        "roles": roles and asdict(roles),
    }
    if roles:
        names = {category.id: category.name for category in categories}
        renamed = [
            replace(found, names=[names.get(c, "") for c in found.category_ids])
            for found in detections
        ]
        metrics |= person_scores(categories, examples, renamed, roles, threshold, max_detections)
    return metrics


def evaluation_folder(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> OutputFolder:
    """Call it before the work: it refuses a folder where writing would lose a file."""
    return OutputFolder(path, "evaluation", (METRICS, DETECTIONS, DATASET, IMAGE_PATHS), inputs)


def write_evaluation(
    output_dir: PathLike | OutputFolder,
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    metrics: dict[str, Any],
) -> None:
    """Writes the folder that `compare` reads. metrics.json comes last, and marks it complete.

    Where no image has a label, it also writes the results for an evaluation server.
    """
    folder = output_dir if isinstance(output_dir, OutputFolder) else evaluation_folder(output_dir)
    if not has_labels(examples):
        folder.write(SUBMISSION, _submission(categories, examples, detections))
    rows = to_rows([e.id for e in examples], [e.file_name for e in examples], detections)
    paths = [str(e.source.resolve()) if isinstance(e.source, Path) else None for e in examples]
    folder.remove(METRICS)
    folder.write(DETECTIONS, json.dumps(rows))
    folder.write(DATASET, json.dumps(to_coco(categories, examples)))
    folder.write(IMAGE_PATHS, json.dumps(paths))
    folder.write(METRICS, json.dumps(metrics, indent=2) + "\n")


def has_labels(examples: Sequence[Example]) -> bool:
    return any(len(example.labels) for example in examples)


def _submission(
    categories: Sequence[Category], examples: Sequence[Example], detections: Sequence[Detections]
) -> str:
    """COCO's four fields, and only the data's classes."""
    known = {category.id for category in categories}
    rows = [
        {"image_id": example.id, "category_id": id_, "bbox": box, "score": round(value, 6)}
        for example, found in zip(examples, detections, strict=True)
        for id_, box, value in zip(
            found.category_ids,
            to_xywh(found.boxes).round(2).tolist(),
            found.scores.tolist(),
            strict=True,
        )
        if id_ in known
    ]
    return json.dumps(rows, separators=(",", ":"))


def summary(metrics: dict[str, Any]) -> str:
    """A few lines for the terminal, in percent."""

    def line(title: str, scores: dict[str, Any], *keys: str) -> str:
        return f"{title}: " + "  ".join(f"{key} {percent(scores[key])}" for key in keys)

    keys = "AP", "AP50", "AP75", "APs", "APm", "APl", "AP50s"
    precision = f" in {metrics['precision']}" if "precision" in metrics else ""
    lines = [line(f"{metrics['images']} images{precision}", metrics, *keys)]
    if "threshold_from" in metrics:
        lines.append(f"Threshold {metrics['threshold']:.3g}, {metrics['threshold_from']}.")
    if metrics.get("true_boxes"):
        lines.append("The true boxes were added to the proposals, which flatters these scores.")
    if "proposals" in metrics:
        recalls = "R50", "R50s", "R50m", "R50l", "AR"
        lines.append(line("Proposal recall", metrics["proposals"], *recalls))
    if "add_ons" in metrics:
        lines.append(line("Add-ons", metrics["add_ons"], "AP", "AP50"))
        lines.append(line("Attached add-ons", metrics["attached_add_ons"], "AP", "AP50"))
        lines += _link_lines(metrics["links"])
    for item, scores in metrics.get("lacks", {}).items():
        lines += _alarm_lines(item, scores)
    return "\n".join(lines)


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"


def _alarm_lines(item: str, scores: dict[str, Any]) -> list[str]:
    def f1(key: str) -> str:
        ends = " to ".join(map(percent, scores[key]["interval"] or ()))
        return f"F1 {percent(scores[key]['value'])}" + (ends and f" ({CONFIDENCE:.0%}: {ends})")

    precision, labelled = _share(scores["precision"]), _share(scores["labelled_precision"])
    lines = [
        f"Lacks {item}: precision {precision}, recall {_share(scores['recall'])}, {f1('f1')}",
        f"  Violators told has: {_share(scores['violators_told_has'])};"
        f" people told unsure: {_share(scores['told_unsure'])}",
    ]
    if labelled != precision:
        lines.insert(1, f"  On labelled people alone: precision {labelled}, {f1('labelled_f1')}")
    return lines


def _link_lines(links: dict[str, Any]) -> list[str]:
    accuracy, best = links["accuracy"], links["best_rule"]
    lines = []
    if "model" in accuracy and best:
        lines.append(
            f"Right owner among several people: {_share(accuracy['model'])}; "
            f"the best box rule, {best}: {_share(accuracy[best])}"
        )
    if "model" in accuracy and links["unheld"]["model"]["of"]:
        lines.append(f"Unheld objects given no owner: {_share(links['unheld']['model'])}")
    return lines


def _share(share: Share) -> str:
    return f"{percent(share['value'])} ({share['count']} of {share['of']})"
