"""Train a detector, or resume a stopped run. Without --data, run the demo."""

import argparse
import logging
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from ctx_tf.cli import _flags, _quiet

if TYPE_CHECKING:
    from ctx_tf.training.trainer import Result

logger = logging.getLogger(__name__)

DEMO_OVERLAY = "gin/demo.gin"
_DRAWN = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gin_file", action="append", required=True, help="a config; later ones override earlier"
    )
    parser.add_argument("--gin_params", action="append", default=[], help="a binding, applied last")
    _flags.add_data(parser, required=False)
    parser.add_argument("--model_dir", type=Path, help="default: runs/<gin>-<dataset>")
    parser.add_argument("--init_from", type=Path, help="a model folder to start from")


def run(args: argparse.Namespace) -> None:
    from ctx_tf.data.readers import read_dataset

    dataset = None if args.data is None else read_dataset(args.data, args.images)
    _quiet.import_tensorflow()

    from ctx_tf.data.scenes import generate_scenes
    from ctx_tf.evaluation.outputs import summary
    from ctx_tf.training.config import parse_config
    from ctx_tf.training.trainer import train

    parse_config(args.gin_file + ([] if dataset else [DEMO_OVERLAY]), args.gin_params)
    if dataset is None:
        logger.info("No --data: using generated scenes, with %s on top.", DEMO_OVERLAY)
        dataset = generate_scenes()
    name = "-".join([*(Path(file).stem for file in args.gin_file), dataset.name])
    model_dir = args.model_dir or Path("runs", re.sub(r"[^\w.-]+", "_", name))
    result = train(dataset, model_dir, args.init_from)
    if result.is_chief:
        _draw_samples(result, model_dir / "samples.jpg")
        print(summary(result.metrics))
        print(_next_commands(args, model_dir, result))


def _draw_samples(result: "Result", path: Path) -> None:
    from ctx_tf.data.images import read_image
    from ctx_tf.reporting.drawing import contact_sheet, draw_detections

    drawn = [
        draw_detections(read_image(example.source), found.above(result.model.threshold))
        for example, found in zip(result.examples[:_DRAWN], result.detections, strict=False)
    ]
    contact_sheet(drawn).save(path, quality=90)


def _next_commands(args: argparse.Namespace, model_dir: Path, result: "Result") -> str:
    """For the demo, this also saves a few scenes to try `predict` on."""
    folder = shlex.quote(str(model_dir))
    configs = " ".join(f"--gin_file={shlex.quote(name)}" for name in args.gin_file)
    images, own_data = "YOUR_IMAGES", []
    if args.data is None:
        images, own_data = f"{folder}/scenes", [f"train {configs} --data=YOUR_DATASET"]
        (model_dir / "scenes").mkdir(exist_ok=True)
        for example in result.examples[:_DRAWN]:
            (model_dir / "scenes" / example.file_name).write_bytes(example.source.read_bytes())
    commands = [
        f"predict --model_dir={folder} --images={images}",
        f"export --model_dir={folder} --export_dir={folder}/export",
        *own_data,
    ]
    lines = "".join(f"\n  ctx-tf {command}" for command in commands)
    return f"\nThe model is in {folder}, with some results drawn in samples.jpg. Try next:{lines}"
