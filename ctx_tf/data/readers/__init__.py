"""Reads a dataset in any supported format."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from ctx_tf.data.dataset import Category, Dataset, Example


def read_dataset(data: str, images: str | None = None) -> Dataset:
    """Reads a COCO folder or annotation file."""
    path = Path(data)
    files = {"train": path}
    if path.is_dir():
        files = {s: f for s in ("train", "val") for f in path.glob(f"annotations/*_{s}*.json")}
    splits = {}
    for split, file in files.items():
        coco = json.loads(file.read_bytes())
        categories = tuple(
            Category(c["id"], c["name"], c.get("supercategory", "")) for c in coco["categories"]
        )
        label = {c.id: index for index, c in enumerate(categories)}
        rows = defaultdict(list)
        for row in coco["annotations"]:
            rows[row["image_id"]].append(row)
        folder = Path(images) if images else file.parent.parent / file.stem.split("_")[-1]
        examples = []
        for image in coco["images"]:
            own = rows[image["id"]]
            boxes = np.array([r["bbox"] for r in own], np.float64).reshape(-1, 4)
            boxes[:, 2:] += boxes[:, :2]
            ids = tuple(r["id"] for r in own)
            owners = [ids.index(r["attached_to"]) if r.get("attached_to") else -1 for r in own]
            examples.append(
                Example(
                    image["id"],
                    image["file_name"],
                    folder / image["file_name"],
                    image["height"],
                    image["width"],
                    boxes,
                    np.array([label[r["category_id"]] for r in own], np.int32),
                    np.array([r["iscrowd"] for r in own], bool),
                    np.array([r["area"] for r in own], np.float64),
                    ids,
                    tuple(r.get("segmentation") or None for r in own),
                    np.array(owners, np.int32) if any("attached_to" in r for r in own) else None,
                )
            )
        splits[split] = tuple(examples)
    return Dataset(path.stem, categories, splits)
