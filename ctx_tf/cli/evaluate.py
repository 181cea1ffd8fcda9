"""Score a model, or any detector's COCO results file, on a dataset."""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctx_tf.cli import _flags
from ctx_tf.errors import UserError

if TYPE_CHECKING:
    from ctx_tf.data.dataset import Category, Dataset, Example, Id
    from ctx_tf.data.detections import Detections

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model_dir", type=Path, help="a folder that train wrote")
    source.add_argument("--results", type=Path, help="a COCO results file")
    _flags.add_data(parser)
    parser.add_argument(
        "--split", help="default: val, or the images that training held out of an unsplit dataset"
    )
    parser.add_argument("--output_dir", type=Path, help="default: runs/evaluation")
    parser.add_argument(
        "--max_detections", type=_flags.count, help="an image (default: the model's, or 100)"
    )
    _flags.add_required_items(parser)


def run(args: argparse.Namespace) -> None:
    from ctx_tf.data.readers import read_dataset
    from ctx_tf.evaluation import outputs

    dataset = read_dataset(args.data, args.images)
    output_dir = args.output_dir or Path("runs", "evaluation")
    if args.results and args.results.resolve() == (output_dir / outputs.DETECTIONS).resolve():
        raise UserError(f"Scoring would overwrite {args.results}. Choose another --output_dir.")
    examples, found, settings = (_read if args.results else _detect)(args, dataset)
    metrics = outputs.evaluate(dataset.categories, examples, found, **settings)
    outputs.write_evaluation(output_dir, dataset.categories, examples, found, metrics)
    print(outputs.summary(metrics))
    print(f"Written to {output_dir}")


Scored = tuple[Sequence["Example"], list["Detections"], dict[str, Any]]


def _read(args: argparse.Namespace, dataset: "Dataset") -> Scored:
    from ctx_tf.data.attachments import choose_roles
    from ctx_tf.data.results import read_results
    from ctx_tf.data.splits import select_split

    examples, settings = select_split(dataset, args.split), dict[str, Any]()
    if args.max_detections:
        settings["max_detections"] = args.max_detections
    if required := args.required_items:
        settings["roles"] = choose_roles(dataset.categories, examples, required_items=required)
    return examples, read_results(args.results, dataset.categories, examples), settings


def _detect(args: argparse.Namespace, dataset: "Dataset") -> Scored:
    from tqdm import tqdm

    import ctx_tf
    from ctx_tf.data.images import verify_images
    from ctx_tf.data.splits import select_split, with_validation
    from ctx_tf.training.digests import labels_digest

    predictor = ctx_tf.load(args.model_dir)
    model = predictor.model
    if args.max_detections:
        model.detector.selection.max_detections = args.max_detections
    trained_on = labels_digest(dataset.splits.get("train", ())) == model.run["train_split"]
    examples = select_split(with_validation(dataset) if trained_on else dataset, args.split)
    roles = _flags.roles_of(model, args.required_items)
    ids = _ids_by_name(model.categories, dataset.categories)
    verify_images(examples)
    found = []
    results = predictor.stream((example.source for example in examples), model.threshold)
    for result in tqdm(results, "Scoring", len(examples), unit="image"):
        if isinstance(result, UserError):
            raise result
        detections = result.detections
        found.append(replace(detections, category_ids=[ids[name] for name in detections.names]))
    limit = model.detector.selection.max_detections
    return examples, found, {"roles": roles, "threshold": model.threshold, "max_detections": limit}


def _ids_by_name(ours: Sequence["Category"], theirs: Sequence["Category"]) -> dict[str, "Id"]:
    """The dataset's id for each of the model's classes. One that it lacks gets an unused id."""
    known = {c.name.casefold(): c.id for c in theirs} | {c.name: c.id for c in theirs}
    ids = {c.name: known.get(c.name, known.get(c.name.casefold())) for c in ours}
    missing = [name for name, found in ids.items() if found is None]
    if len(missing) == len(ids):
        raise UserError(f"The data has none of the model's classes: {', '.join(missing)}.")
    if missing:
        logger.warning("Not scored, since the data lacks these classes: %s.", ", ".join(missing))
    unused = max((c.id for c in theirs if isinstance(c.id, int)), default=0) + 1
    return {
        name: unused + missing.index(name) if found is None else found
        for name, found in ids.items()
    }
