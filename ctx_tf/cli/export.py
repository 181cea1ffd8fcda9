"""Export a model as a SavedModel for TF Serving, or as a LiteRT file for small devices."""

import argparse

from ctx_tf.cli import _flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_model(parser)
    parser.add_argument(
        "--format",
        choices=("saved_model", "litert"),
        default="saved_model",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--export_dir",
        help="default: MODEL_DIR/export, or runs/export",
    )
    parser.add_argument(
        "--max_megapixels",
        type=_flags.count,
        help="larger images are flagged and not decoded (default: the limit that predict has)",
    )


def run(args: argparse.Namespace) -> None:
    is_litert = args.format == "litert"
    model = _flags.load_model(
        args, "int8" if is_litert else "auto" if args.gin_params else "float32"
    )
    path = model.export(args.export_dir, args.format, max_megapixels=args.max_megapixels)
    serving = "" if is_litert else f" TF Serving's model base path is {path.parent.resolve()}."
    print(f"Exported to {path}.{serving}")
