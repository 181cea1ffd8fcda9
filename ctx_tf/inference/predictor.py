"""Running a trained detector on a stream of images.

Whatever needs TensorFlow is imported where it is used, so a converted model starts without it.
"""

from __future__ import annotations  # pdoc reads them, and some name what is not imported.

import functools
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.attachments import Roles, with_required_items
from ctx_tf.data.canvas import Inputs
from ctx_tf.data.dataset import Example, Proposed
from ctx_tf.data.images import ImageLike, image_size, read_image
from ctx_tf.data.pipeline import read_ahead
from ctx_tf.data.proposals import external_boxes, tidied
from ctx_tf.errors import UserError
from ctx_tf.files import PathLike
from ctx_tf.inference.external.detections import ExternalDetections
from ctx_tf.inference.external.sources import ExternalBoxes, read_external_boxes
from ctx_tf.inference.outline import Task
from ctx_tf.inference.padded import all_boxes, unpad, warn_if_full
from ctx_tf.inference.result import Result
from ctx_tf.inference.streams import collected, detached
from ctx_tf.inference.video import DEFAULT_FPS
from ctx_tf.inference.video.tracking import Tracking
from ctx_tf.progress import progress
from ctx_tf.structures.tensors import PaddedDetections

if TYPE_CHECKING:
    from ctx_tf.inference.litert_backend import LiteRtBackend
    from ctx_tf.inference.tensorflow_backend import TensorFlowBackend
    from ctx_tf.inference.tiles import Merged
    from ctx_tf.models import Detector

logger = logging.getLogger(__name__)

type Backend = LiteRtBackend | TensorFlowBackend

_LARGEST_KEPT = 16_000_000
"""In pixels. A larger file is read again if it is drawn."""


@dataclass(frozen=True)
class _Job:
    """One image on its way through the model."""

    name: str | None
    image: Any
    external: ExternalBoxes
    inputs: Inputs
    tiled: Merged | None = None


class Predictor:
    """Runs a trained detector on images. Any number of threads may call it at once.

    Attributes:
        threshold: The operating score threshold that training chose.
        categories: The classes, with the ids of the training data.
        roles: The person class, its add-ons and the required items. None where nothing is linked.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._outline = backend, backend.outline
        self.threshold, self.categories = self._outline.threshold, self._outline.categories
        self.roles: Roles | None = self._outline.roles if self._outline.items else None
        self._as_converted: str | None = None

    @property
    def detector(self) -> Detector:
        """The `keras.Model`. Once you change it, a converted model gives way to it."""
        tensorflow = self._backend.tensorflow
        if tensorflow is not self._backend:
            self._as_converted = self._as_converted or tensorflow.fingerprint()
        return tensorflow.trained.detector

    @property
    def precision(self) -> str:
        """What it detects in: "float32", "bfloat16" or "int8"."""
        return self.backend.precision

    @property
    def backend(self) -> Backend:
        """@private"""
        if self._as_converted and self._as_converted != self._backend.tensorflow.fingerprint():
            logger.warning("The detector was changed, so it now runs in float32 and not in int8.")
            self._backend, self._as_converted = self._backend.tensorflow, None
        return self._backend

    def predict(
        self, images: Iterable[ImageLike], score_threshold: float | None = None, **options: Any
    ) -> list[Result]:
        """One result an image, with the detections that reach the threshold.

        Takes the arguments of `stream`. An image that cannot be used raises a `UserError`.
        """
        linked_from = score_threshold
        if score_threshold is not None and options.get("results") is None:
            linked_from = max(score_threshold, self.threshold)
        return collected(self.stream(images, linked_from, **options), images, score_threshold)

    def stream(
        self,
        images: Iterable[ImageLike],
        score_threshold: float | None = None,
        *,
        required_items: Sequence[str] | None = None,
        tile: int | None = None,
        results: Any = None,
        owner: str | None = None,
        items: Sequence[str] | None = None,
        rescore: bool = False,
        proposals: Any = None,
        box_order: str | None = None,
        data: PathLike | None = None,
        explain: bool = False,
    ) -> Iterator[Result | UserError]:
        """For each image in turn all its detections, or why it has none. Memory stays flat.

        Args:
            images: Paths, encoded images, PIL images, or uint8 arrays [height, width, 3] in RGB.
            score_threshold: The least score of the people and objects that are linked, listed and
                drawn. By default the operating threshold, or 0 for `results` without `rescore`.
            required_items: The add-ons that everyone should have. By default the model's.
            tile: Also look at overlapping squares of this many pixels a side.
            results: Another detector's. `ctx_tf.link` describes them, `owner` and `items`.
            rescore: Adjust the scores of `results` by the model's head and contexts.
            proposals: For a model trained on boxes from files: such files, or for each image its
                boxes [N, 4], best first. A scored model takes records, as in `results`.
            box_order: Of .mat files.
            data: The annotation file that says what a results file's ids stand for.
            explain: Give each result an `explanation` of what the contexts did.
        """
        if tile is not None and not (isinstance(tile, Integral) and tile > 0):
            raise UserError(f"tile is a side in pixels, such as 640, and not {tile!r}.")
        if tile and (explain or results is not None or proposals is not None):
            raise UserError("--tile cannot be combined with --explain, --results or --proposals.")
        if results is None and (rescore or owner or items is not None):
            raise UserError("--rescore, --owner and --items go with --results.")
        named: Any = {"owner": owner, "items": items, "required_items": required_items}
        if results is not None:
            from ctx_tf.inference.linking import ResultsLinker

            linker = ResultsLinker(self.categories, self._outline.roles)
            if not (rescore or explain or box_order or proposals is not None):
                return linker.stream(images, score_threshold, results=results, data=data, **named)
        task: Task = "detect" if results is None else "rescore" if rescore else "link"
        if score_threshold is None:
            score_threshold = 0.0 if task == "link" else self.threshold
        sources: Iterable[Any] = detached(images)
        external: Iterable[ExternalBoxes] = iter(ExternalBoxes, None)
        proposer, backend = self._outline.file_boxes, self.backend
        if any(option is not None for option in (proposer, results, proposals, box_order, data)):
            sources = list(sources)
            external = read_external_boxes(
                sources, self.categories, proposer, proposals, box_order, results, data
            )
        roles = (
            self._roles(required_items) if results is None else linker.roles_for(external, **named)
        )
        if backend.precision == "int8" and (explain or task != "detect"):
            logger.info("Explaining and rescoring run in float32.")
            backend = backend.tensorflow
        pairs = zip(sources, external, strict=False)
        jobs = self._jobs(backend, pairs, task, score_threshold, whole=bool(tile))
        if tile:
            task, jobs = "link", (self._tiled(backend, job, tile) for job in jobs)
        work = ((job, None if isinstance(job, UserError) else job.inputs) for job in jobs)
        return (
            job
            if outputs is None
            else self._result(job, outputs, task, roles, score_threshold, explain)
            for job, outputs in backend.runner(task, explain).map(work)
        )

    def detect(
        self,
        examples: Sequence[Example],
        title: str,
        threshold: float | None = None,
        more_inputs: Callable[[int], Inputs] = lambda _: {},
    ) -> list[dict[str, Any]]:
        """@private For scoring: each image's padded "detections", and a file's by-products.

        Args:
            more_inputs: What else the file takes, by the example's place.
        """
        pairs = ((example.source, ExternalBoxes(example.proposals)) for example in examples)
        backend, threshold = self.backend, self.threshold if threshold is None else threshold
        jobs = self._jobs(backend, pairs, "detect", threshold)

        def work(place: int, job: Any) -> tuple[None, Inputs]:
            if isinstance(job, UserError):
                raise job
            return None, job.inputs | more_inputs(place)

        outputs = backend.runner().map(work(*pair) for pair in enumerate(jobs))
        shown = progress(outputs, title, total=len(examples), unit="image", leave=False)
        return [{"detections": padded, **(more or {})} for _, (padded, more) in shown]

    def track(
        self, frames: PathLike | Iterable[ImageLike], fps: float = DEFAULT_FPS, **options: Any
    ) -> Tracking:
        """Follows people through a clip, or any images `1 / fps` apart. Needs the extra `video`.

        Takes `score_threshold`, `required_items` and `tile` as `stream` does.
        """
        return Tracking(functools.partial(self.stream, **options), frames, fps)

    def _roles(self, required_items: Sequence[str] | None) -> Roles | None:
        """A required item may also be one that only the class-agnostic linker links."""
        roles = self.roles
        if roles and required_items:
            roles = replace(roles, add_ons=(*roles.add_ons, *self._outline.other_items))
        return with_required_items(roles, self.categories, required_items)

    def _jobs(
        self,
        backend: Backend,
        pairs: Iterable[tuple[Any, ExternalBoxes]],
        task: Task,
        threshold: float,
        whole: bool = False,
    ) -> Iterator[Any]:
        """A job or an error for each image. With `whole`, a job holds all its image's pixels."""
        prepare = functools.partial(self._prepare, backend, task, threshold, whole)
        return read_ahead(lambda pair: prepare(*pair), pairs, lambda pair: _pixel_count(pair[0]))

    def _prepare(
        self,
        backend: Backend,
        task: Task,
        threshold: float,
        whole: bool,
        source: Any,
        external: ExternalBoxes,
    ) -> Any:
        try:
            if isinstance(source, UserError):
                raise source
            is_file = not isinstance(source, np.ndarray)
            pixels, inputs = backend.read(read_image(source) if is_file and whole else source)
        except UserError as error:
            return error
        inputs["threshold"] = np.float32(threshold)
        if task != "detect":
            inputs["external_boxes"] = all_boxes(external.boxes, inputs)
        elif self._outline.file_boxes and isinstance(external.boxes, Proposed):
            original, size = inputs["original_size"], inputs["image_size"]
            count = self._outline.file_boxes.most
            inside = tidied(external.boxes, original[0], original[1], count)
            inputs["external_boxes"] = external_boxes(inside, original, size, False, count)
        is_kept = pixels is not None and (whole or pixels.size <= 3 * _LARGEST_KEPT)
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        return _Job(name, pixels if is_kept else source, external, inputs)

    def _tiled(self, backend: Backend, job: Any, tile: int) -> Any:
        """The job with the detections of all tiles, which are then linked on the whole image."""
        from ctx_tf.inference.tiles import detect_in_tiles

        if isinstance(job, UserError):
            return job

        def detect(windows: Iterable[NDArray[np.uint8]]) -> Iterator[PaddedDetections]:
            work = ((None, job.inputs | backend.read(window)[1]) for window in windows)
            return (detections for _, (detections, _) in backend.runner().map(work))

        try:
            merged = detect_in_tiles(job.image, tile, detect)
        except UserError as error:
            return error
        inputs = job.inputs | {"external_boxes": all_boxes(merged, job.inputs)}
        return replace(job, inputs=inputs, tiled=merged)

    def _result(
        self,
        job: _Job,
        outputs: tuple[PaddedDetections, Any],
        task: Task,
        roles: Roles | None,
        threshold: float,
        explain: bool,
    ) -> Result:
        (padded, evidence), boxes = outputs, job.external.boxes
        if isinstance(boxes, ExternalDetections):
            found = boxes.revised(padded) if task == "rescore" else boxes.plain()
        else:
            if job.tiled and self._outline.has_close_look:
                padded = padded._replace(p_lacks=job.tiled.p_lacks, verdicts=job.tiled.verdicts)
            warn_if_full(padded, self.threshold, job.name or "An image")
            found = unpad(padded, self.categories, self._outline.items)
        why = None
        if explain:
            from ctx_tf.inference.explanations import to_explanation

            base = self._backend.tensorflow.trained.detector.base
            why = to_explanation(evidence, job.inputs, base, threshold)
        result = Result(
            **vars(found),
            image=job.image,
            threshold=threshold,
            roles=roles,
            file_name=job.name,
            image_id=job.external.image_id,
            explanation=why,
            external_rows=boxes.rows if isinstance(boxes, ExternalDetections) else (),
            external_places=job.external.places,
        )
        is_external = isinstance(boxes, ExternalDetections)
        if not roles or (not is_external and result.verdicts.keys() >= {*roles.required_items}):
            return result
        from ctx_tf.inference.linking import with_links

        if not is_external:
            return with_links(result, roles, roles.add_ons)
        own = self.roles if task == "rescore" else None
        return with_links(result, roles, own.add_ons if own and own.person == roles.person else ())


def _pixel_count(source: Any) -> int:
    with suppress(UserError):
        if not isinstance(source, UserError):
            is_array = isinstance(source, np.ndarray)
            return math.prod(source.shape[:2] if is_array else image_size(source))
    return 0
