"""Detect objects in images and clips, link them to people and draw the results."""

import argparse
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ctx_tf.cli import _flags, _quiet
from ctx_tf.errors import UserError
from ctx_tf.files import fresh_folder
from ctx_tf.inference.video import DEFAULT_FPS, require_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model_dir", type=Path, help="a folder that train wrote (default: the pretrained model)"
    )
    parser.add_argument(
        "--images", required=True, help="an image, a clip, a folder or a quoted glob"
    )
    parser.add_argument(
        "--output_dir", help="default: runs/predictions, then runs/predictions-2, ..."
    )
    parser.add_argument(
        "--score_threshold",
        type=_flags.fraction,
        help="for drawings and people.json (default: the model's operating threshold)",
    )
    _flags.add_required_items(parser)
    parser.add_argument(
        "--classes",
        type=lambda text: [name.strip() for name in text.split(",") if name.strip()],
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
    parser.add_argument(
        "--results", type=Path, help="another detector's COCO results, to rescore and link"
    )
    _flags.add_proposals(parser)
    parser.add_argument(
        "--data", help="the annotation file that says what a results file's ids stand for"
    )


def run(args: argparse.Namespace) -> None:
    import ctx_tf
    from ctx_tf.inference.outputs import PredictionWriter, find_sources, output_folder

    sources = find_sources(args.images)
    if sources.clips and (args.results or args.proposals or args.explain):
        clip = min(sources.clips)
        raise UserError(f"{clip} is a clip, and takes no --results, --proposals or --explain.")
    if not sources.images:
        require_extra()
    inputs = args.results, args.data, *(args.proposals or ())
    folder = args.output_dir and output_folder(args.output_dir, inputs)
    _quiet.import_tensorflow()
    model = ctx_tf.load(args.model_dir)
    if args.classes and not args.results:
        _check_classes(args.classes, [category.name for category in model.model.categories])
    folder = folder or output_folder(fresh_folder("runs/predictions"))
    writer = PredictionWriter(folder, sources, args.classes)
    try:
        with writer:
            writer.write(partial(_stream, model, args), args.fps)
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


def _stream(predictor: Any, args: argparse.Namespace, images: Iterable[Any]) -> Iterator[Any]:
    import numpy as np

    from ctx_tf.inference.external.sources import read_given
    from ctx_tf.inference.result import Result
    from ctx_tf.structures.detections import Verdict

    model = predictor.model
    roles = _flags.roles_of(model, args.required_items) if args.required_items else model.roles
    roles = roles if model.detector.links_objects else None
    threshold = predictor.threshold if args.score_threshold is None else args.score_threshold
    given = None
    if isinstance(images, list):
        given = read_given(model, images, args.proposals, args.box_order, args.results, args.data)
    for place, old in enumerate(
        predictor.stream(images, threshold, given, args.tile, args.explain)
    ):
        if isinstance(old, UserError):
            yield old
            continue
        found, p_lacks, verdicts = old.detections, {}, {}
        names, confident = np.array(found.names, object), found.scores >= threshold
        for item in roles.required_items if roles else ():
            lacks = ~np.isin(range(len(found)), found.attached_to[confident & (names == item)])
            person = confident & (names == (roles and roles.person))
            p_lacks[item] = 1.0 * (lacks & person)
            verdicts[item] = np.where(person, lacks, Verdict.NONE)
        yield Result(
            **vars(replace(found, p_lacks=p_lacks, verdicts=verdicts)),
            image=old.pixels,
            threshold=threshold,
            roles=roles,
            image_id=given[place].image_id if given else None,
            explanation=old.explanation,
            external_rows=old.rows,
        )
