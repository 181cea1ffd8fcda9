"""Trains the model that ships in the package. docs/model.md describes it."""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path

from ctx_tf.training.batches import Feed
from ctx_tf.training.config import parse_config

from ctx_tf.data.canvas import Canvases
from ctx_tf.data.readers import read_dataset
from ctx_tf.data.splits import hold_out
from ctx_tf.evaluation.threshold import operating_threshold
from ctx_tf.hardware import choose_hardware
from ctx_tf.inference.predictor import load_for_inference
from ctx_tf.models import storage
from ctx_tf.models.proposals.detr import Detr
from ctx_tf.models.trunks.resnet import ResNet
from ctx_tf.training.cache import FeatureCache
from ctx_tf.training.frozen_steps import FrozenPieces
from ctx_tf.training.trainer import CALIBRATION_SEED, CALIBRATION_SHARE, train
from ctx_tf.training.validation import detect

HUB_MODEL = "facebook/detr-resnet-50@1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
HUB_PARTS = "trunk", "proposer"
CANVASES = (800, 1088), (1088, 800), (800, 1216), (1216, 800), (800, 1344), (1344, 800)
"""DETR's own size. The heads are trained on the default canvases, which are far smaller."""
WATCHED = 20
"""Validation images for training's closing score. `evaluate` scores the shipped model."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder in COCO's layout")
    parser.add_argument("--model_dir", type=Path, default=Path("runs", "pretrained"))
    parser.add_argument("--output_dir", type=Path, default=storage.PRETRAINED_DIR)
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
    parse_config(["gin/detr.gin", *args.gin_file], args.gin_params)
    model = train(dataset, args.model_dir, args.init_from).model

    trunk, proposer = model.detector.trunk, model.detector.proposer
    assert isinstance(trunk, ResNet)
    assert isinstance(proposer, Detr)
    trunk.pretrained = proposer.pretrained = HUB_MODEL
    model.detector.canvases = CANVASES
    model.run["init_from"] = None
    args.output_dir.mkdir(parents=True, exist_ok=True)
    storage.save_model(model, args.output_dir, HUB_PARTS)

    model = load_for_inference(args.output_dir)
    calibration = hold_out(unseen, CALIBRATION_SHARE, CALIBRATION_SEED)[1]
    feed = Feed(calibration, Canvases(CANVASES), choose_hardware())
    pieces = FrozenPieces(model.detector, model.detector.detection_reads(), (), FeatureCache())
    found = detect(model, feed, pieces, "Calibrating")
    model.threshold = operating_threshold(model.categories, calibration, found)
    storage.save_model(model, args.output_dir, HUB_PARTS)


if __name__ == "__main__":
    main()
