"""Score a model, or any detector's COCO results file, on a dataset."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctx_tf.cli import _flags
from ctx_tf.errors import UserError

if TYPE_CHECKING:
    from ctx_tf.data.dataset import Dataset, Example
    from ctx_tf.structures.detections import Detections

Scored = tuple[Sequence["Example"], list["Detections"], dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_model(parser)
    parser.add_argument("--results", type=Path, help="a COCO results file, in place of a model")
    _flags.add_data(parser)
    parser.add_argument(
        "--split", help="default: val, or the images that training held out of an unsplit dataset"
    )
    parser.add_argument(
        "--subset", type=_flags.count, help="score this many images, the same for every model"
    )
    _flags.add_proposals(parser)
    parser.add_argument(
        "--true_boxes", action="store_true", help="add the labelled boxes to the proposals"
    )
    parser.add_argument("--output_dir", type=Path, help="default: runs/evaluation")
    parser.add_argument(
        "--max_detections", type=_flags.count, help="an image (default: the model's, or 100)"
    )
    _flags.add_required_items(parser)


def run(args: argparse.Namespace) -> None:
    from ctx_tf.data.readers import read_dataset
    from ctx_tf.evaluation import outputs

    if args.results and (args.proposals or args.box_order or args.true_boxes):
        raise UserError(
            "--proposals, --box_order and --true_boxes go with a model, and not with --results."
        )
    output_dir = args.output_dir or Path("runs", "evaluation")
    _refuse_overwriting(args, output_dir, outputs.DETECTIONS, outputs.DATASET)
    dataset = read_dataset(args.data, args.images)
    if not args.results:
        names = [
            "split",
            "subset",
            "proposals",
            "box_order",
            "true_boxes",
            "max_detections",
            "required_items",
        ]
        model = _flags.load_model(args)
        print(
            outputs.summary(
                model.evaluate(
                    dataset, output_dir=output_dir, **{n: getattr(args, n) for n in names}
                )
            )
        )
        return
    examples, found, metrics = _score_results(args, dataset)
    outputs.write_evaluation(output_dir, dataset.categories, examples, found, metrics)
    if _has_labels(examples):
        print(outputs.summary(metrics))
        print(f"Written to {output_dir}")
    else:
        _refuse_overwriting(args, output_dir, outputs.SUBMISSION)
        path = output_dir / outputs.SUBMISSION
        outputs.write_submission(path, dataset.categories, examples, found)
        print(f"These {len(examples)} images have no labels, so nothing is scored.")
        print(f"The results for an evaluation server are in {path}")


def _refuse_overwriting(args: argparse.Namespace, output_dir: Path, *names: str) -> None:
    written = {(output_dir / name).resolve() for name in names}
    for given in filter(None, (args.results, args.data, *(args.proposals or ()))):
        if Path(given).resolve() in written:
            raise UserError(f"Scoring would overwrite {given}. Choose another --output_dir.")


def _has_labels(examples: Sequence["Example"]) -> bool:
    return any(len(example.labels) for example in examples)


def _score_results(args: argparse.Namespace, dataset: "Dataset") -> Scored:
    from ctx_tf.data.attachments import choose_roles
    from ctx_tf.data.results import read_results
    from ctx_tf.data.splits import select_split, subset
    from ctx_tf.evaluation.outputs import evaluate

    categories, split = dataset.categories, select_split(dataset, args.split)
    by_image = dict(zip(split, read_results(args.results, categories, split), strict=True))
    examples = subset(split, args.subset)
    found, settings = [by_image[example] for example in examples], dict[str, Any]()
    if args.max_detections:
        settings["max_detections"] = args.max_detections
    if args.required_items and _has_labels(examples):
        settings["roles"] = choose_roles(categories, examples, required_items=args.required_items)
    return examples, found, evaluate(categories, examples, found, **settings)
