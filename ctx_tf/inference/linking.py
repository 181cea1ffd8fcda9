"""Links and verdicts for detections of any class, from their boxes alone. No model is run."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ctx_tf.data.attachments import MAX_DISTANCE, Roles
from ctx_tf.data.class_pairs import names_item
from ctx_tf.data.dataset import Category
from ctx_tf.data.images import ImageLike, image_size
from ctx_tf.data.item_names import people_classes
from ctx_tf.data.names import match_classes
from ctx_tf.errors import UserError
from ctx_tf.files import PRETRAINED_DIR, PathLike, local_path
from ctx_tf.inference.external.detections import ExternalDetections
from ctx_tf.inference.external.roles import external_roles
from ctx_tf.inference.external.sources import ExternalBoxes, read_external_boxes
from ctx_tf.inference.result import Result
from ctx_tf.inference.streams import collected, detached
from ctx_tf.models import storage
from ctx_tf.models.contexts.box_linker import link_by_boxes
from ctx_tf.models.contexts.verdicts import judge_by_links
from ctx_tf.structures.detections import NO_OWNER
from ctx_tf.structures.tensors import PaddedDetections


def link(
    images: Iterable[ImageLike],
    results: Any,
    *,
    owner: str | None = None,
    items: Sequence[str] | None = None,
    required_items: Sequence[str] | None = None,
    score_threshold: float | None = None,
    data: PathLike | None = None,
) -> list[Result]:
    """Another detector's results as they were, in their order, with links and verdicts.

    Args:
        images: Paths, encoded images, PIL images or uint8 arrays. They are read only to be drawn.
        results: A COCO results file, a folder of YOLO text files, or for each image what
            Ultralytics, supervision or torchvision gives, or a dict of `boxes`, `scores`, and
            `names` or `category_ids`.
        owner: The class that owns. By default the one named like people.
        items: The classes that it can own. By default those named like worn or held things.
        required_items: The items that every owner should have.
        score_threshold: Leave out the detections that score less.
        data: The annotation file or data.yaml that says what ids stand for. By default COCO's.
    """
    stream = ResultsLinker.of_model(None).stream(
        images,
        score_threshold,
        results=results,
        data=data,
        owner=owner,
        items=items,
        required_items=required_items,
    )
    return collected(stream, images, score_threshold)


@dataclass(frozen=True)
class ResultsLinker:
    """Links another detector's results. A model lends only its class ids and default roles."""

    categories: Sequence[Category]
    roles: Roles | None

    @classmethod
    def of_model(cls, model_dir: PathLike | None) -> ResultsLinker:
        folder = PRETRAINED_DIR if model_dir is None else local_path(model_dir)
        return cls(*storage.classes_of(storage.read_model(folder)[1]))

    def stream(
        self,
        images: Iterable[ImageLike],
        score_threshold: float | None = None,
        *,
        results: Any,
        data: PathLike | None = None,
        **roles: Any,
    ) -> Iterator[Result | UserError]:
        """As `Predictor.stream`. `roles` are its `owner`, `items` and `required_items`."""
        if results is None:
            raise UserError("There are no `results` to link.")
        sources = list(detached(images))
        external = read_external_boxes(sources, self.categories, None, None, None, results, data)
        chosen = self.roles_for(external, **roles)
        return (
            _linked(source, own, chosen, score_threshold or 0.0)
            for source, own in zip(sources, external, strict=True)
        )

    def roles_for(self, external: Iterable[Any], **roles: Any) -> Roles:
        classes = next((own.boxes.classes for own in external), ())
        return external_roles(classes, [c.name for c in self.categories], self.roles, **roles)


def _linked(source: Any, external: ExternalBoxes, roles: Roles, threshold: float) -> Any:
    try:
        if not isinstance(source, UserError | np.ndarray):
            image_size(source)
    except UserError as error:
        return error
    if isinstance(source, UserError):
        return source
    assert isinstance(external.boxes, ExternalDetections)
    result = Result(
        **vars(external.boxes.plain()),
        image=source,
        threshold=threshold,
        file_name=os.fspath(source) if isinstance(source, str | os.PathLike) else None,
        image_id=external.image_id,
        external_rows=external.boxes.rows,
        external_places=external.places,
    )
    return with_links(result, roles)


class _Classes(NamedTuple):
    classes: tuple[str, ...]
    person: str
    absence_classes: Any


def with_links(found: Result, roles: Roles, settled: Collection[str] = ()) -> Result:
    """With these roles' links and verdicts. Its own verdicts stay, as do the links of `settled`."""
    classes, count = (roles.person, *roles.add_ons), len(found)
    names = list(dict.fromkeys(found.names))
    places = dict(zip(names, match_classes(names, classes), strict=True))
    labels = np.array([-1 if places[name] is None else places[name] for name in found.names], int)
    is_settled = np.array([n in settled for n in found.names], bool) & (labels > 0)
    far = [roles.limit(name) > MAX_DISTANCE or names_item(name, "ball") for name in classes]

    def row(values: Any, dtype: type, fill: float = 0) -> tf.Tensor:
        """As a batch of one, with a row of padding so that it is never empty."""
        values = np.asarray(values, dtype)
        return tf.constant(np.insert(values, count, fill, axis=0)[None])

    with tf.device("CPU"):
        indices, scores = row(labels, np.int32, -1), row(found.scores, np.float32)
        linked = PaddedDetections.unlinked(
            row(found.boxes, np.float32), scores, indices, indices, indices >= 0
        )._replace(
            owners=row(np.where(is_settled, found.attached_to, NO_OWNER), np.int32, NO_OWNER),
            owner_scores=row(np.where(is_settled, found.attachment_scores, 0), np.float32),
        )
        owns = row((labels == 0) & (found.scores >= found.threshold), bool)
        is_item, is_far = row((labels > 0) & ~is_settled, bool), row(np.take(far, labels), bool)
        linked = _link(linked, owns, is_item, is_far, bool(people_classes([roles.person])))
        items = [name for name in roles.add_ons if name not in roles.absence_classes.values()]
        if items:
            base = _Classes(classes, roles.person, roles.absence_classes)
            linked = judge_by_links(
                linked, base, items, tf.constant([[found.threshold]], "float32")
            )
    linked = PaddedDetections(*(x.numpy()[0, :count] for x in linked))
    return replace(
        found,
        roles=roles,
        attached_to=linked.owners,
        attachment_scores=linked.owner_scores,
        p_lacks={**dict(zip(items, linked.p_lacks.T, strict=True)), **found.p_lacks},
        verdicts={**dict(zip(items, linked.verdicts.T, strict=True)), **found.verdicts},
    )


_link = tf.function(link_by_boxes, autograph=False, reduce_retracing=True)
