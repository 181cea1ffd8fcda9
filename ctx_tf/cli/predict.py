"""Detect objects in images and clips, link them to people and draw the results."""

import argparse
import math
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from ctx_tf.cli import _flags
from ctx_tf.errors import UserError
from ctx_tf.files import fresh_folder
from ctx_tf.inference.video import DEFAULT_FPS, require_extra

_LINK_OPTIONS = "score_threshold", "required_items", "results", "data", "owner", "items"
_MODEL_OPTIONS = "tile", "explain", "rescore", "proposals", "box_order"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_model(parser)
    _flags.add_precision(parser)
    parser.add_argument(
        "--images", required=True, help="an image, a clip, a folder or a quoted glob"
    )
    parser.add_argument(
        "--output_dir", help="default: runs/predictions, then runs/predictions-2, ..."
    )
    parser.add_argument(
        "--score_threshold",
        type=_flags.fraction,
        help="for drawings and people.json (default: the model's operating threshold,"
        " or 0 for --results)",
    )
    _flags.add_required_items(parser)
    parser.add_argument(
        "--classes",
        type=_flags.names,
        help="the classes to draw, separated by commas (default: all)",
    )
    parser.add_argument(
        "--fps",
        type=_positive,
        default=DEFAULT_FPS,
        help="how many frames of a clip are looked at in each second (default: %(default)g)",
    )
    parser.add_argument(
        "--explain", action="store_true", help="also draw what the contexts did for each image"
    )
    parser.add_argument(
        "--tile",
        type=_flags.count,
        metavar="PIXELS",
        help="also look at overlapping squares of this side, for small objects in large images",
    )
    parser.add_argument("--results", help="another detector's results, to be linked")
    parser.add_argument("--owner", help="the class in --results that owns (default: people)")
    parser.add_argument(
        "--items",
        type=_flags.names,
        help="classes in --results to link, separated by commas (default: worn and held things)",
    )
    parser.add_argument(
        "--rescore", action="store_true", help="adjust the scores of --results by their context"
    )
    _flags.add_proposals(parser)
    parser.add_argument(
        "--data", help="the annotation file that says what a results file's ids stand for"
    )


def run(args: argparse.Namespace) -> None:
    from ctx_tf.inference.outputs import PredictionWriter, find_sources, output_folder

    sources = find_sources(args.images)
    if sources.clips and (args.results or args.proposals or args.explain):
        clip = min(sources.clips)
        raise UserError(f"{clip} is a clip, and takes no --results, --proposals or --explain.")
    if not sources.images:
        require_extra()
    inputs = args.results, args.data, *(args.proposals or ())
    folder = args.output_dir and output_folder(args.output_dir, inputs)
    options = {name: getattr(args, name) for name in _LINK_OPTIONS}
    model: Any
    if args.results and not any(getattr(args, name) for name in _MODEL_OPTIONS):
        from ctx_tf.inference.linking import ResultsLinker

        model = ResultsLinker.of_model(args.model_dir)
    else:
        model = _flags.load_model(args, args.precision)
        options |= {name: getattr(args, name) for name in _MODEL_OPTIONS}
    if args.classes and not args.results:
        _check_classes(args.classes, [category.name for category in model.categories])
    folder = folder or output_folder(fresh_folder("runs/predictions"))
    writer = PredictionWriter(folder, sources, args.classes)
    try:
        with writer:
            writer.write(partial(model.stream, **options), args.fps)
    except KeyboardInterrupt:
        for failure in writer.failures:
            print(failure, file=sys.stderr)
        raise
    finally:
        for line in writer.summary():
            print(line)
        if not args.output_dir:
            with suppress(OSError):  # Only an empty folder goes, which frees its name.
                folder.path.rmdir()
    if writer.failures:
        raise UserError("\n".join([f"{len(writer.failures)} file(s) failed:", *writer.failures]))


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
    return value


def _check_classes(asked: list[str], names: list[str]) -> None:
    from ctx_tf.data.names import find_class

    if unknown := [name for name in asked if not find_class(name, names)]:
        raise UserError(f"The model has no class {', '.join(unknown)}. It has: {', '.join(names)}.")
