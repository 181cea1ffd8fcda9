"""Train a detector, or resume a stopped run. Without --data, run the demo."""

import argparse
import logging
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ctx_tf.cli import _flags, _quiet

if TYPE_CHECKING:
    from ctx_tf.data.dataset import Dataset
    from ctx_tf.models.proposals.base import FileProposer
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
    _flags.add_proposals(parser)
    parser.add_argument("--model_dir", type=Path, help="default: runs/<gin>-<dataset>")
    parser.add_argument("--init_from", type=Path, help="a model folder to start from")


def run(args: argparse.Namespace) -> None:
    from ctx_tf.data.readers import read_dataset

    dataset = None if args.data is None else read_dataset(args.data, args.images)
    _quiet.import_tensorflow()

    from ctx_tf.data.synthetic.scenes import generate_scenes
    from ctx_tf.evaluation.outputs import summary
    from ctx_tf.training.config import parse_config
    from ctx_tf.training.trainer import train

    parse_config(args.gin_file + ([] if dataset else [DEMO_OVERLAY]), args.gin_params)
    if dataset is None:
        logger.info("No --data: using generated scenes, with %s on top.", DEMO_OVERLAY)
        dataset = generate_scenes()
    name = "-".join([*(Path(file).stem for file in args.gin_file), dataset.name])
    model_dir = args.model_dir or Path("runs", re.sub(r"[^\w.-]+", "_", name))
    result = train(_with_proposals(args, dataset), model_dir, args.init_from)
    if result.is_chief:
        _draw_samples(result, model_dir / "samples.jpg")
        print(summary(result.metrics))
        print(_next_commands(args, model_dir, result))


def _with_proposals(args: argparse.Namespace, dataset: "Dataset") -> "Dataset":
    """A test split beside the others is not used, and needs none."""
    splits = dataset.splits
    used = [e for name in splits if name != "test" or len(splits) == 1 for e in splits[name]]
    given = _flags.proposals_for(args, _file_proposer(), used, dataset.categories, splits)
    changed = dict(zip(used, given, strict=True))
    return replace(
        dataset, splits={name: tuple(changed.get(e, e) for e in splits[name]) for name in splits}
    )


def _file_proposer() -> "FileProposer | None":
    """The config's, if it has one. No other part may be built before the hardware is chosen."""
    import gin

    from ctx_tf.models.proposals.base import FileProposer

    bound = gin.get_bindings("Detector", resolve_references=False).get("proposer")
    is_reference = isinstance(bound, gin.config.ConfigurableReference)
    if is_reference and bound.configurable.wrapped is FileProposer:
        return bound.scoped_configurable_fn()
    return None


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
    given = ["--proposals=THEIR_BOXES"] if args.proposals else []
    given += [f"--box_order={args.box_order}"] if args.box_order else []
    commands = [
        " ".join([f"predict --model_dir={folder} --images={images}", *given]),
        f"export --model_dir={folder} --export_dir={folder}/export",
        *own_data,
    ]
    lines = "".join(f"\n  ctx-tf {command}" for command in commands)
    return f"\nThe model is in {folder}, with some results drawn in samples.jpg. Try next:{lines}"
