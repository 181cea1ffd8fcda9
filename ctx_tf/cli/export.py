"""Export a model as a SavedModel for TF Serving."""

import argparse

from ctx_tf.cli import _flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_model(parser)
    parser.add_argument(
        "--export_dir",
        help="gets a folder for each version (default: MODEL_DIR/export, or runs/export)",
    )
    parser.add_argument(
        "--max_megapixels",
        type=_flags.count,
        help="larger images are flagged and not decoded (default: the limit that predict has)",
    )


def run(args: argparse.Namespace) -> None:
    folder = _flags.load_model(args).export(args.export_dir, max_megapixels=args.max_megapixels)
    print(f"Exported to {folder}. TF Serving's model base path is {folder.parent.resolve()}.")
