"""Flags that several commands share."""

import argparse


def add_data(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--data",
        required=required,
        help="a dataset folder, an annotation file, a TFRecord glob or tfds:NAME",
    )
    parser.add_argument("--images", help="the folder of the images, where they lie elsewhere")
