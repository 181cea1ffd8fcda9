"""Detect objects in images, link them to people and draw the results."""

import argparse
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ctx_tf.cli import _flags, _quiet
from ctx_tf.errors import UserError

if TYPE_CHECKING:
    from ctx_tf.inference.predictor import Prediction

logger = logging.getLogger(__name__)

_DRAWN_SUFFIX, _EXPLAINED_SUFFIX = ".drawn.jpg", ".explained.jpg"
_DETECTIONS, _PEOPLE = "detections.json", "people.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model_dir", type=Path, help="a folder that train wrote (default: the pretrained model)"
    )
    parser.add_argument("--images", required=True, help="a file, a folder or a quoted glob")
    parser.add_argument("--output_dir", type=Path, help="default: runs/predictions")
    parser.add_argument(
        "--score_threshold",
        type=_flags.fraction,
        help="for drawings and people.json (default: the model's operating threshold)",
    )
    _flags.add_required_items(parser)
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
    paths, output_dir = _images(args.images), _output_dir(args)
    _quiet.import_tensorflow()

    import ctx_tf
    from ctx_tf.data.results import to_rows
    from ctx_tf.files import write_atomically
    from ctx_tf.inference.external.sources import read_given
    from ctx_tf.progress import progress
    from ctx_tf.reporting.people import people_report

    predictor = ctx_tf.load(args.model_dir)
    model = predictor.model
    roles = _flags.roles_of(model, args.required_items)
    threshold = predictor.threshold if args.score_threshold is None else args.score_threshold
    given = read_given(model, paths, args.proposals, args.box_order, args.results, args.data)
    results = predictor.stream(paths, threshold, given, args.tile, args.explain)
    results = progress(results, "Predicting", total=len(paths), unit="image")
    ids, names, found, theirs, failures = [], [], [], [], []
    for place, (result, name, own) in enumerate(zip(results, _names(paths), given, strict=True), 1):
        if isinstance(result, UserError):
            failures.append(str(result))
            continue
        _draw(result, threshold, output_dir / name)
        ids.append(place if own.image_id is None else own.image_id)
        names.append(name)
        found.append(result.detections)
        theirs += result.rows

    rows, people = to_rows(ids, names, found), []
    if args.results:
        rows = [{**old, **new, "bbox": old["bbox"]} for old, new in zip(theirs, rows, strict=True)]
    if roles and model.detector.links_objects:
        people = people_report(ids, names, found, roles, threshold)
    for name, content in (_DETECTIONS, rows), (_PEOPLE, people):
        write_atomically(output_dir / name, json.dumps(content).encode())
    count = sum(len(detections.above(threshold)) for detections in found)
    print(f"{count} objects score {threshold:.2f} or more in {len(found)} images: {output_dir}")
    for item in roles.required_items if roles and people else ():
        lacking = sum(item in person["lacks"] for person in people)
        print(f"{lacking} of {len(people)} lack {item}: {output_dir / _PEOPLE}")
    if failures:
        raise UserError(f"{len(failures)} image(s) could not be used:\n" + "\n".join(failures))


def _images(spec: str) -> list[Path]:
    from ctx_tf.data.images import find_images

    ours = _DRAWN_SUFFIX, _EXPLAINED_SUFFIX
    if paths := [path for path in find_images(spec) if not path.name.endswith(ours)]:
        return paths
    raise UserError(f"{spec} has only drawings that predict made.")


def _output_dir(args: argparse.Namespace) -> Path:
    output_dir = args.output_dir or Path("runs", "predictions")
    if (output_dir / "metrics.json").exists():
        raise UserError(f"{output_dir} holds scored detections. Choose another --output_dir.")
    written = {(output_dir / name).resolve() for name in (_DETECTIONS, _PEOPLE)}
    for read in filter(None, (args.results, args.data, *(args.proposals or ()))):
        if Path(read).resolve() in written:
            raise UserError(f"Predicting would overwrite {read}. Choose another --output_dir.")
    return output_dir


def _draw(result: "Prediction", threshold: float, stem: Path) -> None:
    from ctx_tf.reporting.drawing import draw_detections
    from ctx_tf.reporting.explanation import draw_explanation

    stem.parent.mkdir(parents=True, exist_ok=True)
    drawing = draw_detections(result.pixels, result.detections.above(threshold))
    drawing.save(f"{stem}{_DRAWN_SUFFIX}", quality=90)
    if result.explanation:
        draw_explanation(result.explanation).save(f"{stem}{_EXPLAINED_SUFFIX}", quality=90)


def _names(paths: Sequence[Path]) -> list[str]:
    """Each path below the folder that they all share."""
    whole = [os.path.abspath(path) for path in paths]  # noqa: PTH100, links keep their names
    root = os.path.commonpath([Path(path).parent for path in whole])
    return [Path(path).relative_to(root).as_posix() for path in whole]
