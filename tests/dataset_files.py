"""Writes one small dataset in each format, for the readers' tests."""

import json

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 40, 80
BOXES = {
    "a.jpg": [("person", 8, 4, 40, 36), ("helmet", 16, 4, 24, 12)],
    "b.jpg": [("helmet", 40, 10, 60, 30)],
}
NAMES = ["person", "helmet"]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        content = json.dumps(content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_images(folder, names=tuple(BOXES), size=(WIDTH, HEIGHT)):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
        Image.fromarray(pixels).save(folder / name)


def coco():
    objects = [(place, box) for place, own in enumerate(BOXES.values(), 1) for box in own]
    return {
        "info": {},
        "categories": [{"id": i, "name": name} for i, name in enumerate(NAMES, 1)],
        "images": [
            {"id": i, "file_name": name, "height": HEIGHT, "width": WIDTH}
            for i, name in enumerate(BOXES, 1)
        ],
        "annotations": [
            {
                "id": i,
                "image_id": image,
                "category_id": NAMES.index(name) + 1,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": 0,
                "segmentation": [],
            }
            for i, (image, (name, x1, y1, x2, y2)) in enumerate(objects, 1)
        ],
    }


def write_yolo_labels(folder):
    for image, own in BOXES.items():
        lines = [
            f"{NAMES.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
            f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
            for name, x1, y1, x2, y2 in own
        ]
        write(folder / image.replace(".jpg", ".txt"), "".join(lines))


def write_voc_labels(folder):
    for image, own in BOXES.items():
        objects = "".join(
            f"<object><name>{name}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
            f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
            for name, x1, y1, x2, y2 in own
        )
        write(
            folder / image.replace(".jpg", ".xml"),
            f"<annotation><filename>{image}</filename>\n<size><width>{WIDTH}</width>"
            f"<height>{HEIGHT}</height></size>\n{objects}</annotation>",
        )


def boxes_of(dataset, split="train"):
    """A split in the form of BOXES."""
    return {
        e.file_name: [
            (dataset.categories[label].name, *box)
            for label, box in zip(e.labels, e.boxes.tolist(), strict=True)
        ]
        for e in dataset.splits[split]
    }


def sources_of(dataset, split="train"):
    return [example.source for example in dataset.splits[split]]
