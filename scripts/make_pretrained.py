"""Trains the model that ships in the package. docs/model.md describes it."""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path

import ctx_tf
from ctx_tf.data.item_names import OTHER_HELD
from ctx_tf.data.readers import read_dataset
from ctx_tf.data.scored_images import training_record
from ctx_tf.data.splits import hold_out
from ctx_tf.files import PRETRAINED_DIR
from ctx_tf.models import PersonContext, storage
from ctx_tf.training.calibration import calibrate
from ctx_tf.training.trainer import CALIBRATION_SEED, CALIBRATION_SHARE
from ctx_tf.training.validation import Validator

HUB_PARTS = "trunk", "proposer"
CANVASES = (800, 1088), (1088, 800), (800, 1216), (1216, 800), (800, 1344), (1344, 800)
"""DETR's own size. The heads are trained on the default canvases, which are far smaller."""
WATCHED = 20
"""Validation images for training's closing score. `evaluate` scores the shipped model."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder in COCO's layout")
    parser.add_argument("--model_dir", type=Path, default=Path("runs", "pretrained"))
    parser.add_argument("--output_dir", type=Path, default=PRETRAINED_DIR)
    parser.add_argument("--init_from", type=Path)
    parser.add_argument("--gin_file", action="append", default=[], help="an overlay")
    parser.add_argument("--gin_params", action="append", default=[])
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")

    # DETR was trained on train2017, so its mistakes there are not the ones to correct.
    images = json.loads((args.data / "annotations/instances_train.json").read_bytes())["images"]
    seen = {image["id"] for image in images if "train2017" in image["coco_url"]}
    dataset = read_dataset(str(args.data))
    unseen = tuple(example for example in dataset.splits["train"] if example.id not in seen)
    dataset = replace(dataset, splits={"train": unseen, "val": dataset.splits["val"][:WATCHED]})
    files = ["gin/detr.gin", *args.gin_file]
    model = ctx_tf.train(dataset, files, args.gin_params, args.model_dir, init_from=args.init_from)
    model.detector.configure(canvases=CANVASES)
    model.detector.context(PersonContext).configure(other_add_ons=OTHER_HELD)
    calibration = hold_out(unseen, CALIBRATION_SHARE, CALIBRATION_SEED)[1]
    calibrate(Validator(model.trained, model.hardware), calibration)
    # Users' copies of these photos may be compressed otherwise, so their names are recorded too.
    run = model.trained.run
    run |= {"init_from": None, **training_record(unseen, run, by_coco_name=True)}
    storage.save_model(model.trained, args.output_dir, HUB_PARTS)


if __name__ == "__main__":
    main()
