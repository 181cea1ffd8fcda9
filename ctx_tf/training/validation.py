"""Running the detector over labelled images, and scoring it."""

import logging
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ctx_tf.data.attachments import known_roles, paper_add_ons
from ctx_tf.data.canvas import Canvases, Inputs
from ctx_tf.data.dataset import Category, Example
from ctx_tf.data.names import match_classes
from ctx_tf.data.pipeline import read_ahead
from ctx_tf.data.views import View, Views
from ctx_tf.errors import UserError
from ctx_tf.evaluation import outputs
from ctx_tf.evaluation.coco import overlaps
from ctx_tf.evaluation.person import predictor_ap
from ctx_tf.evaluation.steps import classification_ap, proposal_recall
from ctx_tf.hardware import Hardware
from ctx_tf.inference.by_products import by_products, guesses
from ctx_tf.inference.litert_backend import LiteRtBackend
from ctx_tf.inference.padded import unpad, warn_if_full
from ctx_tf.inference.predictor import Predictor
from ctx_tf.inference.runner import Runner
from ctx_tf.models import AddOnPredictor, ForwardPass
from ctx_tf.models.storage import TrainedDetector
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.tensors import batch_gather, masked_top_k
from ctx_tf.precision.saved import convert
from ctx_tf.progress import progress
from ctx_tf.structures.detections import NO_OWNER, Detections
from ctx_tf.structures.tensors import Tensors
from ctx_tf.training.cache import FeatureCache
from ctx_tf.training.frozen_steps import FrozenSteps

logger = logging.getLogger(__name__)

_DETECTIONS = operator.attrgetter("detections")


@dataclass(frozen=True)
class Validator:
    model: TrainedDetector
    hardware: Hardware
    cache: FeatureCache | None = None
    _runners: dict[Any, Runner] = field(default_factory=dict, init=False)

    def run(
        self,
        examples: Sequence[Example],
        work: Callable[[ForwardPass], Any],
        title: str,
        **options: Any,
    ) -> list[Any]:
        """What `work` reads from each example's pass. The options are those of `FrozenSteps`."""
        if not examples:
            return []
        detector = self.model.detector
        views = Views(examples, Canvases(detector.canvases), same_rows=self.hardware.xla)
        frozen = FrozenSteps(detector, work, self.cache, **options)
        runner = Runner(lambda batch: work(frozen.forward(batch)), frozen.specs, self.hardware)
        if self.cache is None:  # The pass is then the same in every stage, and compiles once.
            runner = self._runners.setdefault(work, runner)
        inputs = read_ahead(
            lambda view: frozen.load(views, view, views.rows([view])),
            map(View, range(len(examples))),
            lambda view: examples[view.number].height * examples[view.number].width,
        )
        return list(progress(runner(inputs), title, total=len(examples), unit="image", leave=False))

    def detect(
        self, examples: Sequence[Example], title: str, learns: Collection[str] = ()
    ) -> list[Detections]:
        found = self.run(examples, _DETECTIONS, title, learns=learns, exact=not learns)
        return [unpad(padded, self.model.categories, self.model.detector.items) for padded in found]

    def assess(
        self,
        categories: Sequence[Category],
        examples: Sequence[Example],
        true_boxes: bool = False,
        converted: LiteRtBackend | None = None,
    ) -> tuple[list[Detections], dict[str, Any]]:
        """The detections and all scores, on examples whose classes are matched to ours by name.

        With `true_boxes`, the labelled boxes are scored besides the proposals (Table 2). A
        `converted` model is scored in the detector's place.
        """
        detector, ours = self.model.detector, renumbered(self.model.categories, categories)
        if missing := [c.name for c in ours if c.id not in {known.id for known in categories}]:
            logger.warning(
                "Not scored, since the data lacks these classes: %s.", ", ".join(missing)
            )
        roles = self.model.roles and known_roles(self.model.roles, categories)
        owner = None
        if roles and "add_ons" in detector.parts():
            owner = [category.name for category in categories].index(roles.person)
        results = self._evidence(examples, owner, true_boxes, converted)
        for example, result in zip(examples, results, strict=True):
            warn_if_full(result["detections"], detector.threshold, example.file_name)
        names = {category.id: category.name for category in categories}
        by_name = {old.name: new for old, new in zip(self.model.categories, ours, strict=True)}
        items = [names.get(by_name[item].id, item) for item in detector.items]
        found = [unpad(result["detections"], ours, items) for result in results]
        limits: dict[str, Any] = {
            "threshold": detector.threshold,
            "max_detections": detector.selection.max_detections,
        }
        metrics = outputs.evaluate(categories, examples, found, roles=roles, **limits)
        metrics["precision"] = converted.precision if converted else detector.compute_dtype
        metrics["true_boxes"] = true_boxes
        pairs = zip(examples, results, strict=True)
        best = [overlaps(e.boxes, result["proposals"]).max(axis=1) for e, result in pairs]
        metrics["proposals"] = proposal_recall(examples, best)
        if "mil" in detector.parts():
            scores = np.array([result["presence"] for result in results])
            add_ons = roles.add_ons if roles else paper_add_ons([c.name for c in categories])
            metrics["classification"] = classification_ap(
                categories, examples, scores, ours, add_ons
            )
        if roles and owner is not None:
            classes = [by_name[name] for name in detector.base.add_ons]
            guessed = [_as_detections(result, classes) for result in results]
            metrics["add_on_predictor"] = predictor_ap(categories, examples, guessed, roles)
        return found, metrics

    def _evidence(
        self,
        examples: Sequence[Example],
        owner: int | None,
        true_boxes: bool,
        converted: LiteRtBackend | None,
    ) -> list[dict[str, Any]]:
        """All that is scored of each image. `owner` is the true people's label.

        The paper's add-on predictor is scored on the true people. For that, or for another limit on
        the detections, the model is converted anew.
        """
        detector = self.model.detector
        predictor = detector.parts().get("add_ons")
        needs_truth = owner is not None and isinstance(predictor, AddOnPredictor)

        def guess(forward: ForwardPass) -> Tensors:
            return _of_true_people(predictor, forward, owner) if needs_truth else {}

        def work(forward: ForwardPass) -> dict[str, Any]:
            found = {"detections": forward.detections, **by_products(detector, forward)}
            return found | guess(forward)

        if not converted:
            return self.run(examples, work, "Scoring", true_boxes=true_boxes, exact=True)
        views = Views(examples, Canvases(detector.canvases), same_rows=True)
        rows = views.rows([]) if needs_truth else 0
        if rows or converted.outline.max_detections != detector.selection.max_detections:
            converted = convert(converted.tensorflow, guess, rows)

        def labels(place: int) -> Inputs:
            return {"truth": views.truth(View(place), rows)} if rows else {}

        return Predictor(converted).detect(examples, "Scoring in int8", detector.threshold, labels)


def _of_true_people(predictor: Any, forward: ForwardPass, label: int | None) -> Tensors:
    """Its guesses for the largest."""
    truth, most = forward.truth, predictor.people.max_detections
    is_person = truth.valid & (truth.labels == label)
    chosen, valid = masked_top_k(box_ops.area(truth.boxes), is_person, most)
    return guesses(forward, predictor.expect_of(forward, batch_gather(truth.boxes, chosen), valid))


def _as_detections(expected: dict[str, Any], add_ons: Sequence[Category]) -> Detections:
    scores = expected["guessed_scores"].ravel()
    classes = list(add_ons) * (len(scores) // len(add_ons))
    unlinked = np.full(len(scores), NO_OWNER, np.int32), np.zeros(len(scores))
    ids, names = [c.id for c in classes], [c.name for c in classes]
    found = Detections(expected["guessed_boxes"], scores, ids, names, *unlinked)
    return found.select(np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)])


def renumbered(ours: Sequence[Category], data: Sequence[Category]) -> list[Category]:
    """The model's classes under the dataset's ids. One that the dataset lacks gets an unused id."""
    places = match_classes([c.name for c in ours], [c.name for c in data])
    if all(place is None for place in places):
        raise UserError(
            f"The data has none of the model's classes: {', '.join(c.name for c in ours)}."
        )
    unused = max((c.id for c in data if isinstance(c.id, int)), default=0) + 1
    return [
        replace(category, id=unused + k if place is None else data[place].id)
        for k, (category, place) in enumerate(zip(ours, places, strict=True))
    ]
