"""Whether each person has each item. B images, D detections, I items."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import tensorflow as tf

from ctx_tf.ops.tensors import shape_list
from ctx_tf.structures.detections import Verdict
from ctx_tf.structures.tensors import PaddedDetections


class Classes(Protocol):
    """The part of a `BaseDetector` that verdicts need."""

    @property
    def classes(self) -> tuple[str, ...]: ...
    @property
    def person(self) -> str | None: ...
    @property
    def absence_classes(self) -> Mapping[str, str]: ...


def judge_by_links(
    linked: PaddedDetections, base: Classes, items: Sequence[str], threshold: tf.Tensor
) -> PaddedDetections:
    """Verdicts from the scores of the objects that each person owns.

    Where a class marks an item's absence, `lacks` needs one of those, and with neither the verdict
    is `unsure`. Otherwise a person lacks whatever they do not own.
    """
    absences = [base.absence_classes.get(item) for item in items]
    has, lacks = _best_owned(linked, base, items), _best_owned(linked, base, absences)
    is_marked = tf.constant([name is not None for name in absences])
    least = tf.maximum(threshold[..., None], 1e-7)
    verdicts = tf.where((has >= least) & (has > lacks), int(Verdict.HAS), int(Verdict.UNSURE))
    says_lacks = tf.where(is_marked, (lacks >= least) & (lacks >= has), has < least)
    verdicts = tf.where(says_lacks, int(Verdict.LACKS), verdicts)
    p_lacks = tf.where(is_marked, (1 + lacks - has) / 2, 1 - has)
    return with_verdicts(linked, base, p_lacks, verdicts)


def with_verdicts(
    detections: PaddedDetections, base: Classes, p_lacks: tf.Tensor, verdicts: tf.Tensor
) -> PaddedDetections:
    """The detections with these verdicts [B, D, I] on their people, and none on the rest."""
    is_person = detections.valid & (detections.labels == base.classes.index(base.person))
    return detections._replace(
        p_lacks=tf.where(is_person[..., None], p_lacks, 0.0),
        verdicts=tf.where(is_person[..., None], verdicts, int(Verdict.NONE)),
    )


def _best_owned(linked: PaddedDetections, base: Classes, names: Sequence[str | None]) -> tf.Tensor:
    """[B, D, len(names)] the best score of each class among what a detection owns, or 0."""
    labels = [-1 if name is None else base.classes.index(name) for name in names]
    scores = tf.where(linked.labels[..., None] == labels, linked.scores[..., None], 0.0)
    owns = linked.owners[:, None] == tf.range(shape_list(scores)[1])[:, None]
    best = [tf.reduce_max(tf.where(owns, x[:, None], 0.0), -1) for x in tf.unstack(scores, axis=-1)]
    return tf.stack(best, axis=-1)
