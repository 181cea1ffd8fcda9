"""Time ctx_tf against torchvision's Faster R-CNN, YOLO and its own targets."""

import argparse
import itertools
import json
import logging
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ctx_tf.cli import _flags
from ctx_tf.errors import UserError
from ctx_tf.files import OutputFolder, local_path

if TYPE_CHECKING:
    from ctx_tf.benchmark.rows import Row
    from ctx_tf.benchmark.runner import Runner

logger = logging.getLogger(__name__)

_FEWEST_IMAGES = 8
_INPUTS = ("model_dir", "lsc_model_dir", "data", "images")
_SETTINGS = (*_INPUTS, "folder_images", "turns", "gin_params")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rows",
        default="cpu",
        help="cpu (the default), gpu, training, scaling or names of rows, separated by commas",
    )
    parser.add_argument("--peer_python", help="a Python that has torchvision and ultralytics")
    parser.add_argument("--model_dir", help="a trained gin/full.gin (default: random weights)")
    parser.add_argument("--lsc_model_dir", help="a trained gin/lsc.gin (default: random weights)")
    parser.add_argument("--data", help="a dataset, for real photos and the training run")
    parser.add_argument("--images", help="a folder of photos, or that of --data's images")
    parser.add_argument("--output_dir", help="default: runs/benchmark/<time>")
    parser.add_argument(
        "--folder_images", type=_flags.count, default=32, help="images a folder (default: 32)"
    )
    parser.add_argument(
        "--train_images", type=_flags.count, default=200, help="for the run (default: 200)"
    )
    parser.add_argument("--turns", type=_flags.count, help="the most timed turns a side")
    parser.add_argument(
        "--gin_params", action="append", default=[], help="a binding for the models that it builds"
    )


def run(args: argparse.Namespace) -> None:
    from ctx_tf.benchmark.rows import all_rows, select
    from ctx_tf.benchmark.runner import PEER_SCRIPT, Runner

    def chosen(workspace: str) -> list[Row]:
        run = {"data": args.data, "data_images": args.images, "train_images": args.train_images}
        rows = all_rows(args.gin_params, args.folder_images, {"workspace": workspace, **run})
        return select(rows, [name.strip() for name in args.rows.split(",")])

    if any(row.ours.case == "whole_run" for row in chosen("")) and not args.data:
        raise UserError("The rows of training/run need --data.")
    if args.folder_images < _FEWEST_IMAGES:
        raise UserError(f"--folder_images must be at least {_FEWEST_IMAGES}, the largest batch.")
    usual = Path("runs", "benchmark", time.strftime("%Y%m%d-%H%M%S"))
    output = OutputFolder(args.output_dir or usual, "benchmark", ["benchmark.json", "benchmark.md"])
    output.path.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="work-", dir=output.path.resolve()) as workspace,
        (output.path / "benchmark.log").open("a") as log,
    ):
        peer = args.peer_python and [str(local_path(args.peer_python)), str(PEER_SCRIPT)]
        runner, rows = Runner(Path(workspace), log, peer, args.turns), chosen(workspace)
        if peer:
            _check_peer(runner)
        inputs = {name: getattr(args, name) for name in _INPUTS}
        runner.prepare(rows, count=args.folder_images, gin_params=args.gin_params, **inputs)
        _measure(args, runner, rows, output)


def _check_peer(runner: Runner) -> None:
    try:
        with runner.worker(is_peer=True):
            pass
    except UserError as error:
        raise UserError(f"--peer_python needs torch and torchvision. {error}") from error


def _measure(
    args: argparse.Namespace, runner: Runner, rows: Sequence[Row], output: OutputFolder
) -> None:
    """Writes the files again after each set of rows, so that stopping early loses little."""
    from ctx_tf.benchmark import report

    settings = {name: value for name in _SETTINGS if (value := getattr(args, name))}
    done, errors = [], list[str]()
    for name, group in itertools.groupby(rows, lambda row: row.set_name):
        logger.info("Measuring %s.", name)
        results = runner.measure(together := list(group))
        done += [(row, report.record(row, results)) for row in together]
        errors += [f"{name}: {side.error}" for side in results.values() if side.error]
        about = {**report.machine(), **runner.versions, **settings}
        content = json.dumps({"about": about, "rows": [found for _, found in done]}, indent=1)
        output.write("benchmark.json", content)
        output.write("benchmark.md", report.markdown(done, about))
    print(report.markdown(done, about))
    print(f"Written to {output.path}")
    if errors:
        failures = "\n".join(dict.fromkeys(errors))
        raise UserError(f"Some rows failed. Details are in {runner.log.name}.\n{failures}")
