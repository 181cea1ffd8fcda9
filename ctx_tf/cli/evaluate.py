"""Score a model, or any detector's results, on a dataset."""

import argparse

from ctx_tf.cli import _flags
from ctx_tf.errors import UserError

_OPTIONS = "images", "split", "subset", "max_detections", "score_threshold", "required_items"
_MODEL_OPTIONS = "proposals", "box_order", "true_boxes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_model(parser)
    _flags.add_precision(parser)
    parser.add_argument("--results", help="a COCO results file or a folder of YOLO .txt files")
    _flags.add_data(parser)
    parser.add_argument(
        "--split",
        help="default: val, or what training holds out of an unsplit dataset (all: the whole)",
    )
    parser.add_argument(
        "--subset", type=_flags.count, help="score this many images, the same for every model"
    )
    _flags.add_proposals(parser)
    parser.add_argument(
        "--true_boxes", action="store_true", help="add the labelled boxes to the proposals"
    )
    parser.add_argument("--output_dir", default="runs/evaluation", help="default: %(default)s")
    parser.add_argument(
        "--max_detections", type=_flags.count, help="an image (default: the model's, or 100)"
    )
    parser.add_argument(
        "--score_threshold",
        type=_flags.fraction,
        help="for links and alarms (default: the model's, or that of the results' best F1)",
    )
    _flags.add_required_items(parser)


def run(args: argparse.Namespace) -> None:
    from ctx_tf.evaluation import outputs
    from ctx_tf.evaluation.results import evaluate_results

    folder = outputs.evaluation_folder(args.output_dir).path
    options = {name: getattr(args, name) for name in (*_OPTIONS, "output_dir")}
    if not args.results:
        options |= {name: getattr(args, name) for name in _MODEL_OPTIONS}
        metrics = _flags.load_model(args, args.precision).evaluate(args.data, **options)
    elif flags := [f"--{name}" for name in ("model_dir", *_MODEL_OPTIONS) if getattr(args, name)]:
        raise UserError(f"With --results there is no model, so leave out {' and '.join(flags)}.")
    elif args.precision != "auto":
        raise UserError("With --results there is no model, so leave out --precision.")
    else:
        metrics = evaluate_results(args.results, args.data, **options)
    if metrics["objects"]:
        print(outputs.summary(metrics), f"Written to {folder}", sep="\n")
    else:
        print(f"These {metrics['images']} images have no labels, so nothing is scored.")
        print(f"The results for an evaluation server are in {folder / outputs.SUBMISSION}")
