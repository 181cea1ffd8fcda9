"""Export a model as a SavedModel for TF Serving."""

import argparse
from pathlib import Path

from ctx_tf.cli import _flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model_dir", type=Path, help="a folder that train wrote (default: the pretrained model)"
    )
    parser.add_argument(
        "--export_dir",
        type=Path,
        help="gets a folder for each version (default: MODEL_DIR/export, or runs/export)",
    )
    parser.add_argument(
        "--max_megapixels",
        type=_flags.count,
        help="larger images are flagged and not decoded (default: the limit that predict has)",
    )


def run(args: argparse.Namespace) -> None:
    from ctx_tf.data.images import MAX_PIXELS
    from ctx_tf.export.saved_model import export
    from ctx_tf.inference.predictor import load_for_inference

    model = load_for_inference(args.model_dir)
    max_pixels = args.max_megapixels * 10**6 if args.max_megapixels else MAX_PIXELS
    export_dir = args.export_dir or (args.model_dir or Path("runs")) / "export"
    folder = export(model, export_dir, max_pixels)
    print(f"Exported to {folder}. TF Serving's model base path is {folder.parent.resolve()}.")
