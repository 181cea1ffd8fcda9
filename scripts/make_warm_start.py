"""Trains the class-agnostic weights that training starts from. docs/training.md describes them."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

import ctx_tf
from ctx_tf.data.readers import read_dataset
from ctx_tf.data.splits import hold_out
from ctx_tf.training.trainer import CALIBRATION_SEED, CALIBRATION_SHARE
from ctx_tf.training.warm_start import WARM_START_FILE, save_warm_start

BINDINGS = [
    "train.stages = [@base/Stage()]",
    "train.warm_start = False",
    "choose_hardware.int8 = False",  # Runs on a GPU start from these weights too.
]
WATCHED = 20
"""Validation images for training's closing score, which nothing depends on."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a dataset of COCO's images")
    parser.add_argument("--model_dir", type=Path, default=Path("runs", "warm_start"))
    parser.add_argument("--output", type=Path, default=WARM_START_FILE)
    parser.add_argument("--gin_params", action="append", default=[])
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")

    dataset = read_dataset(args.data)
    train, val = dataset.splits["train"], dataset.splits["val"][:WATCHED]
    dataset = replace(dataset, splits={"train": train, "val": val})
    model = ctx_tf.train(dataset, ["gin/base.gin"], BINDINGS + args.gin_params, args.model_dir)
    fitted, _ = hold_out(train, CALIBRATION_SHARE, CALIBRATION_SEED)
    save_warm_start(model.detector, fitted, args.output)


if __name__ == "__main__":
    main()
