"""The models and image folders that rows name. They are made once, in a process that is not timed.

Models are "default", "lsc", "shipped", "export" and "N-classes". Images are "photos", "N-people"
and "HEIGHTxWIDTH".
"""

import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf
from PIL import Image

import ctx_tf
from ctx_tf.benchmark.worker import LABELS_FILE, PHOTOS_IN_TURN, Case, seeded_boxes
from ctx_tf.config import gin_config
from ctx_tf.data.attachments import Roles
from ctx_tf.data.canvas import Canvases
from ctx_tf.data.coco_writer import to_coco
from ctx_tf.data.dataset import Category, Example, ImageSource
from ctx_tf.data.images import find_images, image_size, read_image
from ctx_tf.data.inputs import image_inputs, input_specs
from ctx_tf.data.readers import read_dataset
from ctx_tf.data.splits import select_split
from ctx_tf.errors import UserError
from ctx_tf.files import PRETRAINED_DIR, local_path
from ctx_tf.hardware import Hardware, choose_hardware
from ctx_tf.inference.runner import Runner
from ctx_tf.layers.base import building
from ctx_tf.models import Detector, ForwardPass
from ctx_tf.models.storage import TrainedDetector, classes_of, read_model, save_model
from ctx_tf.precision import Precision
from ctx_tf.training import Stage

DEFAULT_CONFIG, SAME_SIZE_CONFIG = "gin/full.gin", "gin/coco_r50_fpn.gin"

PEOPLE_FILE = "people.txt"

_UNTRAINED = {
    "default": (DEFAULT_CONFIG, ["CloseLook.max_people = 3", "CloseLook.person_threshold = 0.0"]),
    "lsc": ("gin/lsc.gin", []),
}
"""Random weights find nobody by themselves."""
_MOST_PHOTOS, _MOST_SEARCHED = 400, 40
_CLASSES, _MOST_ADD_ONS, _OBJECTS = 80, 16, 7
_COCO_SIZES = ((480, 640), (427, 640), (480, 640), (375, 500), (426, 640))
_DISTINCT = 8
"""Of a size that we make ourselves. It is also the largest batch."""


def prepare(
    workspace: str,
    names: Sequence[str],
    count: int,
    gin_params: Sequence[str],
    model_dir: str | None = None,
    lsc_model_dir: str | None = None,
    data: str | None = None,
    images: str | None = None,
) -> Case:
    root = Path(workspace)
    given = {"default": model_dir, "lsc": lsc_model_dir, "shipped": PRETRAINED_DIR}

    @functools.cache
    def model(name: str) -> Path:
        if name == "export":
            ctx_tf.load(model("lsc"), "float32").export(root / name)
        elif folder := given.get(name):
            (root / name).symlink_to(local_path(folder).resolve())
        else:
            config, bindings = _UNTRAINED.get(name, _UNTRAINED["default"])
            classes = _CLASSES if name in given else int(name.removesuffix("-classes"))
            with gin_config([config], [*bindings, *gin_params]):
                save_model(_untrained(classes), root / name)
        return root / name

    categories = _categories(_CLASSES)
    if lsc_model_dir:  # It is the one that is scored.
        categories = classes_of(read_model(model("lsc"))[1])[0]
    is_searched = (data or images) and any(name.endswith("-people") for name in names)
    wanted = max(count, _DISTINCT, _MOST_PHOTOS if is_searched else 0)
    labelled_as, photos = _photos(data, images, categories, wanted)
    for name in names:
        if name == "photos":
            _write(root / name, labelled_as, photos, count)
        elif name.endswith("-people"):
            found = _with_people(model("default"), labelled_as, photos, int(name.split("-")[0]))
            _write(root / name, labelled_as, list(found), len(found))
            (root / name / PEOPLE_FILE).write_text(", ".join(map(str, found.values())))
        elif size := re.fullmatch(r"(\d+)x(\d+)", name):
            resized = [_resized(photo, *map(int, size.groups())) for photo in photos[:_DISTINCT]]
            _write(root / name, labelled_as, resized, count)
        else:
            model(name)
    return Case(lambda _: None, warm_ups=0)


def precision_of(model: str) -> Precision:
    """Random weights have no accuracy to keep, so `auto` could not judge them."""
    return "auto" if Path(model).is_symlink() else "int8"


def people_seen(forward: ForwardPass) -> tf.Tensor:
    """[B] how many people the add-on predictor looks at."""
    return tf.math.count_nonzero(tf.reduce_any(forward["person"]["confidences"] > 0, -1), -1)


def _with_people(
    model: Path, categories: Sequence[Category], photos: Sequence[Example], count: int
) -> dict[Example, int]:
    """The photos in which the model looks at the number of people nearest to `count`."""
    loaded = ctx_tf.load(model, "float32")
    detector, canvases = loaded.detector, Canvases(loaded.detector.canvases)
    if not loaded.roles:
        raise UserError("This row needs a --model_dir with both contexts, from gin/full.gin.")
    specs = {name: input_specs()[name] for name in ("image", "image_size", "original_size")}
    runner = Runner(lambda x: people_seen(detector.forward(x)), specs, loaded.hardware)
    is_person = np.array([category.name == loaded.roles.person for category in categories])
    likeliest = sorted(photos, key=lambda photo: abs(is_person[photo.labels].sum() - count))
    seen: dict[Example, int] = {}
    for photo in likeliest[:_MOST_SEARCHED]:
        [seen[photo]] = map(int, runner([image_inputs(read_image(photo.source), canvases)]))
        if list(seen.values()).count(count) == PHOTOS_IN_TURN:
            break
    return dict(sorted(seen.items(), key=lambda pair: abs(pair[1] - count))[:PHOTOS_IN_TURN])


def _untrained(classes: int, dtype_policy: str = "float32") -> TrainedDetector:
    """The detector of the config in force, with random weights."""
    categories = _categories(classes)
    names = [category.name for category in categories]
    roles = Roles(names[0], tuple(names[1 : 1 + _MOST_ADD_ONS]))
    with building(dtype_policy):
        make = gin.get_bindings("train")["detector"]
        detector = make(names, person=roles.person, add_ons=roles.add_ons)
        detector.build()
    run = {"finished": ["untrained"], "parts": {"untrained": []}}
    return TrainedDetector(detector, categories, roles, run)


def same_size(
    size: Sequence[int], batch: int, gpu: bool, bfloat16: bool, gin_params: Sequence[str]
) -> tuple[Detector, Stage, Hardware]:
    """The model that matches torchvision's, with one canvas, and its base stage."""
    check_device(gpu)
    with gin_config([SAME_SIZE_CONFIG], [f"Detector.canvases = [{tuple(size)}]", *gin_params]):
        hardware = choose_hardware(training=False, mixed_precision=bfloat16, batch_size=batch)
        detector = _untrained(_CLASSES, hardware.dtype_policy).detector
        return detector, gin.get_bindings("train")["stages"][0], hardware


def check_device(gpu: bool) -> None:
    if gpu and not tf.config.list_physical_devices("GPU"):
        raise UserError("TensorFlow sees no GPU.")


def facts_of(detector: Detector) -> dict[str, Any]:
    return {
        "million weights": round(detector.count_params() / 1e6, 1),
        "classes": len(detector.classes),
        "proposals": detector.proposer.count,
    }


def files_in(folder: str, count: int | None = None) -> list[Path]:
    return find_images(folder)[:count]


def examples_in(folder: str) -> tuple[Example, ...]:
    return select_split(read_dataset(str(Path(folder, LABELS_FILE)), folder), None)


def generated_jpeg(height: int, width: int, seed: int) -> bytes:
    """Blobs of colour under grain."""
    blobs = np.random.default_rng(seed).integers(256, size=(24, 32, 3), dtype=np.uint8)
    return _grainy_jpeg(blobs, height, width)


def _grainy_jpeg(pixels: np.ndarray, height: int, width: int) -> bytes:
    """Grain keeps an enlarged image from being quicker to decode than a photo of that size."""
    smooth = np.asarray(Image.fromarray(pixels).resize((width, height)))
    grainy = smooth + np.random.default_rng(0).integers(-12, 13, (height, width, 1), np.int16)
    file = io.BytesIO()
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    return file.getvalue()


class _Made:
    """An image that is made when it is read."""

    def __init__(self, make: Callable[..., bytes], *arguments: Any) -> None:
        self._make, self._arguments = make, arguments

    def read_bytes(self) -> bytes:
        return self._make(*self._arguments)


def _categories(count: int) -> tuple[Category, ...]:
    return tuple(Category(1 + i, f"class {i}" if i else "person") for i in range(count))


def _photos(
    data: str | None, images: str | None, categories: Sequence[Category], count: int
) -> tuple[Sequence[Category], list[Example]]:
    """The first JPEGs that go to the landscape canvas, so that one warm-up serves all."""

    def labelled(source: ImageSource, name: str, height: int, width: int) -> Example:
        boxes = np.array(seeded_boxes(_OBJECTS, height, width))
        labels = np.arange(_OBJECTS, dtype=np.int32) % len(categories)
        areas, crowd = (boxes[:, 2:] - boxes[:, :2]).prod(1), np.zeros(_OBJECTS, bool)
        return Example(0, name, source, height, width, boxes, labels, crowd, areas, (), ())

    examples: Iterator[Example]
    if data:
        dataset = read_dataset(data, images)
        categories = dataset.categories
        examples = iter(dataset.splits.get("val") or next(iter(dataset.splits.values())))
    elif images:
        examples = (labelled(path, path.name, *image_size(path)) for path in find_images(images))
    else:
        sizes = enumerate(itertools.cycle(_COCO_SIZES))
        examples = (labelled(_Made(generated_jpeg, *s, i), ".jpg", *s) for i, s in sizes)
    canvases = Canvases()
    wide = (e for e in examples if canvases.fit(e.height, e.width).canvas == canvases.shapes[0])
    jpegs = (e for e in wide if e.source.read_bytes().startswith(b"\xff\xd8"))
    if not (photos := list(itertools.islice(jpegs, count))):
        raise UserError(f"{data or images} has no landscape JPEG photo, which the rows need.")
    return categories, photos


def _resized(photo: Example, height: int, width: int) -> Example:
    source = _Made(_grainy_jpeg, read_image(photo.source), height, width)
    scale = np.array([width / photo.width, height / photo.height])
    boxes, areas = photo.boxes * np.tile(scale, 2), photo.areas * scale.prod()
    return replace(photo, source=source, height=height, width=width, boxes=boxes, areas=areas)


def _write(
    folder: Path, categories: Sequence[Category], photos: Sequence[Example], count: int
) -> None:
    """A folder of `count` images with COCO labels. Too few photos are repeated."""
    folder.mkdir()
    written, ids = list[Example](), itertools.count(1)
    for number, photo in enumerate(itertools.islice(itertools.cycle(photos), count)):
        path = folder / f"{number:06}.jpg"
        if number < len(photos):
            path.write_bytes(photo.source.read_bytes())
        else:
            path.hardlink_to(folder / written[number % len(photos)].file_name)
        objects = tuple(itertools.islice(ids, len(photo.boxes)))
        own = {"annotation_ids": objects, "masks": photo.masks or (None,) * len(objects)}
        written.append(replace(photo, id=1 + number, file_name=path.name, **own))  # type: ignore[arg-type]
    (folder / LABELS_FILE).write_text(json.dumps(to_coco(categories, written)))
