"""Compare evaluated runs: where they differ, and whether by more than noise."""

import argparse
import gc
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runs",
        nargs="+",
        action="extend",
        required=True,
        metavar="FOLDER",
        help="output folders of `evaluate`; the first is the baseline",
    )
    parser.add_argument(
        "--output_dir",
        type=Path,
        default=Path("comparison"),
        help="where to write report.html and report.json (default: %(default)s)",
    )
    parser.add_argument(
        "--data", help="the dataset, for the pictures, if its images have moved or are in TFRecords"
    )
    parser.add_argument("--images", help="the folder of --data's images, if they lie elsewhere")


def run(args: argparse.Namespace) -> None:
    gc.disable()  # Millions of rows with no cycles among them: searching for some is time lost.
    try:
        _compare(args)
    finally:
        gc.enable()


def _compare(args: argparse.Namespace) -> None:
    from ctx_tf.data.readers import read_dataset
    from ctx_tf.evaluation.comparison import compare
    from ctx_tf.evaluation.runs import read_runs
    from ctx_tf.reporting.report import render

    folders = [p for run in args.runs for p in ([run] if Path(run).exists() else run.split(","))]
    runs = read_runs(folders)
    moved = {}
    if args.data:
        splits = read_dataset(args.data, args.images, log=False).splits.values()
        moved = {(e.id, e.file_name): e.source for split in splits for e in split}
    sources = {e.id: moved.get((e.id, e.file_name), e.source) for e in runs.examples}
    args.output_dir.mkdir(parents=True, exist_ok=True)
    report = compare(runs)
    (args.output_dir / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    (args.output_dir / "report.html").write_text(render(report, sources), "utf-8", "replace")
    print(*report["verdicts"], f"Wrote {args.output_dir / 'report.html'}", sep="\n")
