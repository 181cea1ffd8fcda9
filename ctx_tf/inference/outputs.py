"""The folder that `predict` writes. Whatever stops it, the finished images' rows are kept."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from ctx_tf.data.images import IMAGE_SUFFIXES, find_images
from ctx_tf.errors import UserError
from ctx_tf.files import OutputFolder, PathLike
from ctx_tf.inference.result import Result, Stream, jpeg
from ctx_tf.inference.video import DEFAULT_FPS
from ctx_tf.inference.video.encoder import Encoder
from ctx_tf.inference.video.frames import VIDEO_SUFFIXES, is_clip
from ctx_tf.inference.video.tracking import FrameResult, Tracking
from ctx_tf.interrupts import stop_requests
from ctx_tf.progress import progress
from ctx_tf.reporting.people import BOX_COLUMNS, Row, flattened, shown_items
from ctx_tf.reporting.tables import CsvTable, JsonTable

DETECTIONS, PEOPLE, PEOPLE_TABLE = "detections.json", "people.json", "people.csv"
_DRAWINGS = ".drawn.jpg", ".explained.jpg", ".drawn.mp4", ".alarm.jpg"
_DRAWN, _EXPLAINED, _DRAWN_CLIP, _SNAPSHOT = _DRAWINGS
_LONGEST_JPEG_SIDE = 65500


class Sources(NamedTuple):
    """Files by their paths below the folder that they all share."""

    images: dict[str, Path]
    clips: dict[str, Path]


def find_sources(spec: PathLike) -> Sources:
    """The images and clips of a path or glob, less our drawings."""
    found = find_images(spec, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    paths = [path for path in found if not path.name.endswith(_DRAWINGS)]
    if not paths:
        raise UserError(f"{spec} has only drawings that predict made.")
    whole = {Path(os.path.abspath(path)): path for path in paths}  # noqa: PTH100, links keep their names
    root = os.path.commonpath([path.parent for path in whole])
    sources = Sources({}, {})
    for absolute, path in whole.items():
        kind = sources.clips if is_clip(path) else sources.images
        kind[absolute.relative_to(root).as_posix()] = path
    return sources


def output_folder(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> OutputFolder:
    """Refuses a folder whose tables are not predict's. A drawing that clashes fails alone."""
    return OutputFolder(path, "predictions", (DETECTIONS, PEOPLE, PEOPLE_TABLE), inputs)


class PredictionWriter:
    """Writes rows as they come, and draws in a thread beside the model.

    Inside its `with` block, Ctrl-C and SIGTERM take effect after the image at hand.

    Attributes:
        failures: A line for each file that could not be read or drawn.
    """

    def __init__(
        self, folder: OutputFolder, sources: Sources, classes: Collection[str] | None = None
    ) -> None:
        self.folder, self._sources, self._classes = folder, sources, classes
        self.failures: list[str] = []
        self._images = self._objects = 0
        self._frame_ids = itertools.count(len(sources.images) + 1)
        self._threshold = 0.0
        self._external: dict[int, Row] = {}
        self._lacking = Counter[str]()
        self._table: CsvTable | None = None
        self._job: Future[None] | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._stop = stack.enter_context(stop_requests())
            detections, people, self._table_path = (
                stack.enter_context(self.folder.writing(name))
                for name in (DETECTIONS, PEOPLE, PEOPLE_TABLE)
            )
            self._detections = stack.enter_context(closing(JsonTable(detections)))
            stack.callback(self._add_external)
            self._people = stack.enter_context(closing(JsonTable(people)))
            stack.callback(lambda: self._open_table(()).close())
            self._thread = stack.enter_context(ThreadPoolExecutor(1))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        if error[0] and not self._images:  # An earlier run's files are worth more than nothing.
            self._stack.__exit__(*error)
            return
        self._stack.close()
        self._wait()

    def write(self, stream: Stream, fps: float = DEFAULT_FPS) -> None:
        """An image's id is its place, from 1, unless its result has one. Frames' ids follow."""
        if self._sources.images:
            self._write_images(stream, self._sources.images)
        else:
            stream(())  # A wrong option is the run's error, and not that of each clip.
        for name, path in self._sources.clips.items():
            try:
                self._write_clip(name, Tracking(stream, path, fps))
            except UserError as error:
                self.failures.append(str(error))
            except OSError as error:
                self.failures.append(f"{name} was not finished: {error}")

    def summary(self) -> list[str]:
        if not self._images:
            return []
        unit = "frames" if self._sources.clips else "images"
        unit = "images and frames" if all(self._sources) else unit
        found = f"{self._objects} objects score {self._threshold:.2f} or more"
        return [f"{found} in {self._images} {unit}: {self.folder.path}"] + [
            f"{count} of {self._people.count} lack {item}: {self.folder.path / PEOPLE_TABLE}"
            for item, count in self._lacking.items()
        ]

    def _write_images(self, stream: Stream, images: dict[str, Path]) -> None:
        results = progress(
            stream(list(images.values())), "Predicting", total=len(images), unit="image"
        )
        for place, (name, result) in enumerate(zip(images, results, strict=True), 1):
            if isinstance(result, UserError):
                self.failures.append(str(result))
            else:
                image_id = place if result.image_id is None else result.image_id
                self._add_image(replace(result, file_name=name, image_id=image_id))
            if self._stop.is_set():
                raise KeyboardInterrupt

    def _add_image(self, result: Result) -> None:
        self._add_people(result.people_rows(self._add_detections(result)))
        self._in_background(partial(self._draw, result))

    def _write_clip(self, name: str, tracking: Tracking) -> None:
        """The frames before a stop or damage keep their tracks' rows and their drawn video."""
        self.folder.check(name + _DRAWN_CLIP)
        total = tracking.duration and math.ceil(tracking.duration * tracking.fps)
        stack, encoder = ExitStack(), None
        try:
            for frame in progress(tracking, name, total=total, unit="frame"):
                if encoder is None:
                    path = stack.enter_context(self.folder.writing(name + _DRAWN_CLIP))
                    encoder = stack.enter_context(closing(Encoder(path, tracking.fps)))
                    stack.callback(self._wait)
                frame = replace(frame, file_name=name, image_id=next(self._frame_ids))
                self._add_detections(frame)
                self._in_background(partial(self._draw_frame, frame, encoder))
                if self._stop.is_set():
                    raise KeyboardInterrupt
        finally:
            if encoder:
                self._add_people([{"file_name": name, **row} for row in tracking.people])
            stack.close()

    def _add_detections(self, result: Result) -> int:
        """Returns the id of the first."""
        self._open_table(shown_items(result, result.roles))
        first_id = self._detections.count + len(self._external) + 1
        rows = result.detection_rows(first_id)
        if result.external_places:
            self._external.update(zip(result.external_places, rows, strict=True))
        else:
            self._detections.add(rows)
        self._images += 1
        self._objects += int((result.scores >= result.threshold).sum())
        self._threshold = result.threshold
        self._lacking.update(dict.fromkeys(result.roles.required_items if result.roles else (), 0))
        return first_id

    def _add_external(self) -> None:
        """A results file's rows wait until the end, to be written in that file's order."""
        self._detections.add(self._external[place] for place in sorted(self._external))

    def _add_people(self, rows: Sequence[Row]) -> None:
        self._people.add(rows)
        self._open_table(()).add(map(flattened, rows))
        self._lacking.update(item for row in rows for item in row["lacks"])

    def _open_table(self, items: Sequence[str]) -> CsvTable:
        """The first call fixes the columns."""
        if self._table is None:
            columns, fields = ["file_name"], ["verdict", "p_lacks"]
            if self._sources.images:
                columns += ["image_id", "id", *BOX_COLUMNS, "score"]
            if self._sources.clips:
                columns += ["track_id", "first_time", "last_time", "frames"]
                fields += ["lacked_during"]
            columns += [f"{item}_{field}" for item in items for field in fields]
            self._table = CsvTable(self._table_path, columns)
        return self._table

    def _in_background(self, job: Callable[[], None]) -> None:
        """One job at a time, so that no images queue up."""
        self._wait()
        self._job = self._thread.submit(job)

    def _wait(self) -> None:
        job, self._job = self._job, None
        if job:
            job.result()

    def _draw(self, result: Result) -> None:
        self._save(f"{result.file_name}{_DRAWN}", partial(result.draw, self._classes))
        if result.explanation:
            from ctx_tf.reporting.explanation import draw_explanation

            explain = partial(draw_explanation, result.explanation)
            self._save(f"{result.file_name}{_EXPLAINED}", explain)

    def _draw_frame(self, frame: FrameResult, encoder: Encoder) -> None:
        encoder.add(frame.draw(self._classes), frame.time)
        for track_id in frame.alarms:
            [person] = np.flatnonzero(frame.track_ids == track_id)
            alone = frame.select(np.array([person, *np.flatnonzero(frame.attached_to == person)]))
            self._save(
                f"{frame.file_name}.track{track_id}.{frame.time:.2f}s{_SNAPSHOT}", alone.draw
            )

    def _save(self, name: str, draw: Callable[[], Image.Image]) -> None:
        try:
            picture = draw()
            if max(picture.size) > _LONGEST_JPEG_SIDE:
                raise UserError(f"A JPEG's side has at most {_LONGEST_JPEG_SIDE:,} pixels.")
            self.folder.write(name, jpeg(picture))
        except (UserError, OSError) as error:
            self.failures.append(f"{name} was not saved: {error}")
