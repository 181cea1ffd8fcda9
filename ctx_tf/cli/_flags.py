"""Flags that several commands share."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ctx_tf.errors import UserError

if TYPE_CHECKING:
    from ctx_tf.data.attachments import Roles
    from ctx_tf.data.dataset import Category, Example
    from ctx_tf.models.proposals.base import Proposer
    from ctx_tf.models.storage import Model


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
        type=Path,
        action="append",
        help="boxes for a FileProposer: a folder of .mat files or a COCO results file (repeatable)",
    )
    parser.add_argument(
        "--box_order",
        metavar="{xyxy0,xyxy1,yxyx0,yxyx1}",
        help="of .mat files: the columns, then the number of the first pixel (MCG: yxyx1)",
    )


def proposals_for(
    args: argparse.Namespace,
    proposer: "Proposer | None",
    examples: "Sequence[Example]",
    categories: "Sequence[Category]",
    splits: "Mapping[str, Sequence[Example]] | None" = None,
) -> "Sequence[Example]":
    """The examples with the boxes of --proposals, which a FileProposer needs and no other takes."""
    from ctx_tf.data.proposals import with_proposals
    from ctx_tf.models.proposals.base import FileProposer

    if not isinstance(proposer, FileProposer):
        if args.proposals or args.box_order:
            raise UserError(
                "This model makes its own proposals. --proposals and --box_order are for one with"
                " `Detector.proposer = @FileProposer()`."
            )
        return examples
    if not args.proposals:
        kinds = "" if proposer.scored else "a folder of .mat files or "
        raise UserError(
            f"This model takes its boxes from files. Pass {kinds}a COCO results file as"
            " --proposals."
        )
    return with_proposals(
        examples,
        args.proposals,
        categories,
        scored=proposer.scored,
        box_order=args.box_order,
        count=proposer.count,
        splits=splits,
    )


def add_required_items(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--required_items",
        type=lambda text: [name.strip() for name in text.split(",") if name.strip()],
        help="add-ons that every person should have, separated by commas (default: the model's)",
    )


def roles_of(model: "Model", required_items: list[str] | None) -> "Roles | None":
    """The model's roles, with the flag's required items in place of its own."""
    from ctx_tf.data.attachments import with_required_items

    if required_items is not None and not model.detector.links_objects:
        return with_required_items(None, model.categories, required_items)
    return with_required_items(model.roles, model.categories, required_items)


def fraction(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1")
    return value


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return value
