"""Detect objects in images, link them to people and draw the results."""

import argparse
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from ctx_tf.cli import _flags, _quiet
from ctx_tf.errors import UserError

logger = logging.getLogger(__name__)

_DRAWN_SUFFIX = ".drawn.jpg"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model_dir", type=Path, required=True, help="a folder that train wrote")
    parser.add_argument("--images", required=True, help="a file, a folder or a quoted glob")
    parser.add_argument("--output_dir", type=Path, help="default: runs/predictions")
    parser.add_argument(
        "--score_threshold",
        type=_flags.fraction,
        help="for drawings and people.json (default: the model's operating threshold)",
    )
    _flags.add_required_items(parser)


def run(args: argparse.Namespace) -> None:
    from ctx_tf.data.images import find_images

    paths = [path for path in find_images(args.images) if not path.name.endswith(_DRAWN_SUFFIX)]
    if not paths:
        raise UserError(f"{args.images} has only drawings that predict made.")
    output_dir = args.output_dir or Path("runs", "predictions")
    if (output_dir / "metrics.json").exists():
        raise UserError(f"{output_dir} holds scored detections. Choose another --output_dir.")
    _quiet.import_tensorflow()

    import ctx_tf
    from ctx_tf.data.people import people_report
    from ctx_tf.data.results import to_rows
    from ctx_tf.files import write_atomically
    from ctx_tf.progress import progress
    from ctx_tf.reporting.drawing import draw_detections

    predictor = ctx_tf.load(args.model_dir)
    roles = _flags.roles_of(predictor.model, args.required_items)
    threshold = predictor.threshold if args.score_threshold is None else args.score_threshold
    ids, names, found, failures = [], [], [], []
    results = progress(
        predictor.stream(paths, threshold), "Predicting", total=len(paths), unit="image"
    )
    for image_id, (result, name) in enumerate(zip(results, _names(paths), strict=True), 1):
        if isinstance(result, UserError):
            failures.append(str(result))
            continue
        drawing = output_dir / (name + _DRAWN_SUFFIX)
        drawing.parent.mkdir(parents=True, exist_ok=True)
        draw_detections(result.pixels, result.detections.above(threshold)).save(drawing, quality=90)
        ids.append(image_id)
        names.append(name)
        found.append(result.detections)

    people = []
    if roles and predictor.model.detector.links_objects:
        people = people_report(ids, names, found, roles, threshold)
    for name, rows in ("detections.json", to_rows(ids, names, found)), ("people.json", people):
        write_atomically(output_dir / name, json.dumps(rows).encode())
    count = sum(len(detections.above(threshold)) for detections in found)
    print(f"{count} objects score {threshold:.2f} or more in {len(found)} images: {output_dir}")
    for item in roles.required_items if roles and people else ():
        lacking = sum(item in person["lacks"] for person in people)
        print(f"{lacking} of {len(people)} lack {item}: {output_dir / 'people.json'}")
    if failures:
        raise UserError(f"{len(failures)} image(s) could not be read:\n" + "\n".join(failures))


def _names(paths: Sequence[Path]) -> list[str]:
    """Each path below the folder that they all share."""
    whole = [os.path.abspath(path) for path in paths]  # noqa: PTH100, links keep their names
    root = os.path.commonpath([Path(path).parent for path in whole])
    return [Path(path).relative_to(root).as_posix() for path in whole]
