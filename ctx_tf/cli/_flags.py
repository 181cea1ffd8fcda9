"""Flags that several commands share."""

import argparse
import importlib
import sys
from typing import TYPE_CHECKING

import ctx_tf
from ctx_tf.errors import UserError
from ctx_tf.files import local_path
from ctx_tf.precision import PRECISIONS, Precision

if TYPE_CHECKING:
    from ctx_tf.api import Model


def add_model(parser: argparse.ArgumentParser) -> None:
    """The flags of `load_model`."""
    parser.add_argument(
        "--model_dir", help="a folder that train wrote (default: the shipped model)"
    )
    parser.add_argument(
        "--gin_params",
        action="append",
        default=[],
        help="a setting of choose_hardware, such as choose_hardware.xla=False",
    )
    add_imports(parser)


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        default="auto",
        help="auto (the default) is the fastest that keeps the model's accuracy",
    )


def load_model(args: argparse.Namespace, precision: Precision) -> Model:
    import_modules(args)
    return ctx_tf.load(args.model_dir, precision, gin_params=args.gin_params)


def add_imports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--imports",
        type=names,
        action="extend",
        default=[],
        help="modules or .py files that define parts of your own, separated by commas",
    )


def import_modules(args: argparse.Namespace) -> None:
    """Imports the modules of --imports, which may lie in the working folder."""
    for name in args.imports:
        path = local_path(name)
        folder, module = (path.parent, path.stem) if path.suffix == ".py" else (path.cwd(), name)
        sys.path.insert(0, str(folder.absolute()))
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UserError(f"Cannot import {name}: {error}.") from error
        finally:
            sys.path.remove(str(folder.absolute()))


def add_data(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--data",
        required=required,
        help="a dataset folder, an annotation file, a TFRecord glob or tfds:NAME",
    )
    parser.add_argument("--images", help="the folder of the images, where they lie elsewhere")


def add_proposals(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--proposals",
        action="append",
        help="boxes for a FileProposer: a folder of .mat files or a COCO results file (repeatable)",
    )
    parser.add_argument(
        "--box_order",
        metavar="{xyxy0,xyxy1,yxyx0,yxyx1}",
        help="of .mat files: the columns, then the number of the first pixel (MCG: yxyx1)",
    )


def add_required_items(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--required_items",
        type=names,
        help="add-ons that every person should have, separated by commas (default: the model's)",
    )


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def fraction(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1")
    return value


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return value
