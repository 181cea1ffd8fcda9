"""Reads a dataset in any supported format. docs/data.md describes the formats."""

import gc
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ctx_tf.data.dataset import Dataset
from ctx_tf.data.images import expand
from ctx_tf.data.readers import coco, records, voc, yolo
from ctx_tf.data.readers.assemble import assemble
from ctx_tf.data.readers.draft import Notes, Part
from ctx_tf.data.readers.files import Source, absolute, dataset_files
from ctx_tf.errors import UserError

logger = logging.getLogger(__name__)

_FORMATS = {"YOLO": yolo, "COCO": coco, "Pascal VOC": voc, "TFRecord": records}
_OUR_OUTPUTS = ("dataset.json", "report.json", "people.json", "detections.json", "metrics.json")


def read_dataset(data: str, images: str | None = None, *, log: bool = True) -> Dataset:
    """Reads a dataset folder, an annotation file, a glob of files or `tfds:NAME`.

    `images` is the folder of the images, where they lie elsewhere. Images are opened only where the
    labels state no size; `verify_images` checks them. With `log`, logs the dataset's notes.
    """
    notes, data = Notes(), os.fspath(data)
    if data.startswith("tfds:"):
        name = data.removeprefix("tfds:")
        dataset = assemble(re.sub(r"\W+", "-", name), records.read_tfds(name, notes), notes)
    else:
        source = _source(data, images)
        is_named = source.is_lone and source.files[0].suffix.lower() == ".json"
        name = source.files[0].stem if is_named else source.root.name
        with no_cycle_collection():
            dataset = assemble(name, _read(source, notes), notes)
    for note in dataset.notes if log else ():
        logger.info(note)
    return dataset


@contextmanager
def no_cycle_collection() -> Iterator[None]:
    """Reading makes millions of objects and no cycles, which the collector would scan in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _source(data: str, images: str | None) -> Source:
    path, folder = absolute(data), absolute(images) if images else None
    if folder and not folder.is_dir():
        raise UserError(f"--images must be a folder, and {images} is not one.")
    if data and path.is_dir():
        return Source(path, dataset_files(path), True, folder)
    files = [file for file in expand(path) if file.is_file()]
    if not files:
        raise UserError(f"--data={data} matches no file or folder.")
    return Source(Path(os.path.commonpath([file.parent for file in files])), files, False, folder)


def _read(source: Source, notes: Notes) -> dict[str, Part]:
    """Reads the one dataset in a source. Files that our commands wrote there come last."""
    theirs = replace(source, files=[f for f in source.files if f.name not in _OUR_OUTPUTS])
    found = {name: files for name, module in _FORMATS.items() if (files := module.find(theirs))}
    if not found and (files := coco.find(source)):
        found = {"COCO": files}
    if not found:
        raise UserError(_nothing_found(source))
    if len(found) > 1:
        choices = (f"\n  {name}: {_argument(files)}" for name, files in found.items())
        raise UserError(
            f"{source.root} holds labels in several formats. Pass one as --data:{''.join(choices)}"
        )
    ((name, files),) = found.items()
    return _FORMATS[name].read(source, files, notes)


def _argument(files: list[Path]) -> str:
    """A value of `--data` that selects these files."""
    if len(files) == 1:
        return str(files[0])
    suffix = re.sub(r"-\d+-of-\d+$", "*", files[0].suffix)
    return f"'{os.path.commonpath(files)}/**/*{suffix}'"


def _nothing_found(source: Source) -> str:
    place = source.root if source.is_folder else source.files[0]
    if yolo.has_labels(source):
        return f"{place} has YOLO or DOTA labels but no class names. Add a classes.txt."
    if empty := [f for f in source.with_suffix(".json", ".xml") if not f.stat().st_size]:
        return f"{empty[0]} is empty. Export the labels again."
    if any(file.name == "annotations.xml" for file in source.files):
        return f"{place} holds CVAT's own XML. Export the labels as COCO, YOLO or Pascal VOC."
    if any(file.suffix.lower() in (".zip", ".tar", ".gz") for file in source.files):
        return f"Found no labels in {place}. Unpack the archive, and pass its folder."
    return (
        f"Found no labels in {place}. Expected COCO (.json), YOLO (data.yaml, obj.names or "
        "classes.txt), Pascal VOC (.xml) or TFRecord (.tfrecord) files."
    )
