"""Compare evaluated runs: where they differ, and whether by more than noise."""

import argparse
import json

from ctx_tf.files import OutputFolder, local_path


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
        default="comparison",
        help="where to write report.html and report.json (default: %(default)s)",
    )
    parser.add_argument(
        "--data", help="the dataset, for the pictures, if its images have moved or are in TFRecords"
    )
    parser.add_argument("--images", help="the folder of --data's images, if they lie elsewhere")


def run(args: argparse.Namespace) -> None:
    from ctx_tf.data.readers import no_cycle_collection, read_dataset
    from ctx_tf.evaluation.comparison import compare, summary
    from ctx_tf.evaluation.runs import read_runs
    from ctx_tf.reporting.report import render

    output = OutputFolder(args.output_dir, "comparison", ["report.json", "report.html"])
    listed = ([run] if local_path(run).exists() else run.split(",") for run in args.runs)
    with no_cycle_collection():
        runs = read_runs([folder for folders in listed for folder in folders])
        report = compare(runs)
    moved = {}
    if args.data:
        splits = read_dataset(args.data, args.images, log=False).splits.values()
        moved = {(e.id, e.file_name): e.source for split in splits for e in split}
    sources = {e.id: moved.get((e.id, e.file_name), e.source) for e in runs.examples}
    output.write("report.json", json.dumps(report, indent=2) + "\n")
    page = output.write("report.html", render(report, sources))
    print(summary(report), f"Wrote {page}", sep="\n")
