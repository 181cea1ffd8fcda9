"""All scores of a set of detections, and the folder that holds them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ctx_tf.data.attachments import Roles, attach, known_roles
from ctx_tf.data.coco_writer import to_coco
from ctx_tf.data.dataset import Category, Example
from ctx_tf.data.results import to_rows, to_xywh
from ctx_tf.evaluation.coco import score
from ctx_tf.evaluation.person import person_scores
from ctx_tf.evaluation.statistics import Share
from ctx_tf.files import write_atomically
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
    max_detections: int = 100,
) -> dict[str, Any]:
    """The contents of metrics.json: the COCO scores and, with `roles`, those about people.

    Detections are matched to classes by category id. Roles of classes that `categories` lacks,
    as a model trained on other data may have, are left out.
    """
    roles = roles and known_roles(roles, categories)
    metrics = {
        **score(categories, examples, detections, max_detections),
        "images": len(examples),
        "threshold": float(threshold),
        "max_detections": max_detections,
        "roles": roles and asdict(roles),
    }
    if roles:
        labelled = [attach(example, categories, roles) for example in examples]
        names = {category.id: category.name for category in categories}
        renamed = [
            replace(found, names=[names.get(c, "") for c in found.category_ids])
            for found in detections
        ]
        metrics |= person_scores(categories, labelled, renamed, roles, threshold, max_detections)
    return metrics


def write_evaluation(
    output_dir: Path | str,
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    metrics: dict[str, Any],
) -> None:
    """Writes the folder that `compare` reads. metrics.json comes last, and marks it complete."""
    folder = Path(output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / METRICS).unlink(missing_ok=True)
    rows = to_rows([e.id for e in examples], [e.file_name for e in examples], detections)
    paths = [str(e.source.resolve()) if isinstance(e.source, Path) else None for e in examples]
    (folder / DETECTIONS).write_text(json.dumps(rows))
    (folder / DATASET).write_text(json.dumps(to_coco(categories, examples)))
    (folder / IMAGE_PATHS).write_text(json.dumps(paths))
    (folder / METRICS).write_text(json.dumps(metrics, indent=2) + "\n")


def write_submission(
    path: Path,
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
) -> None:
    """Writes results for COCO's evaluation server: its four fields, and only the data's classes."""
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
    write_atomically(path, json.dumps(rows, separators=(",", ":")).encode())


def summary(metrics: dict[str, Any]) -> str:
    """A few lines for the terminal, in percent."""

    def line(title: str, scores: dict[str, Any], *keys: str) -> str:
        return f"{title}: " + "  ".join(f"{key} {percent(scores[key])}" for key in keys)

    keys = "AP", "AP50", "AP75", "APs", "APm", "APl", "AP50s"
    lines = [line(f"{metrics['images']} images", metrics, *keys)]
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
        precision, recall = _share(scores["precision"]), _share(scores["recall"])
        lines.append(f"Lacks {item}: precision {precision}, recall {recall}")
    return "\n".join(lines)


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"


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
