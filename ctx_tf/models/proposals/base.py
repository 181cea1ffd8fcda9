"""Proposers give the candidate boxes of an image. B images, N proposals, K classes."""

from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from ctx_tf.layers.base import Part, configurable

if TYPE_CHECKING:
    from ctx_tf.models.detector import Detector
    from ctx_tf.models.scene import Scene

IMPOSSIBLE = -1e4
"""The logit of a class that a box cannot have."""
_SUREST = 1 - 1e-6


class Proposals(NamedTuple):
    boxes: tf.Tensor
    """[B, N, 4] in canvas pixels, zero where not valid."""
    valid: tf.Tensor
    logits: tf.Tensor | None = None
    """[B, N, 1 + K] where the proposer is itself a detector. Ours then corrects these scores."""


class Proposer(Part):
    count: int
    """N."""
    reads: tuple[str, ...] = ()
    """The pieces of the scene that it reads. With none it reads the neck, and learns with it."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"name": "proposer", **kwargs})

    def attach(self, detector: "Detector") -> None:
        """Takes what it needs to know of the detector."""

    def propose(self, scene: "Scene") -> Proposals:
        raise NotImplementedError


@configurable
class FileProposer(Proposer):
    """Boxes that come with each image, as the scene's input "given".

    That input has "boxes" [B, N, 4] in canvas pixels, "valid", class indices "labels" and "scores".

    Args:
        count: The most boxes an image, best first.
        scored: The boxes are another detector's results, each with its class and score.
    """

    reads = ("given",)

    def __init__(self, count: int = 2000, scored: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.count, self.scored = count, scored

    def propose(self, scene: "Scene") -> Proposals:
        given = scene.inputs["given"]
        if not self.scored:
            return Proposals(given["boxes"], given["valid"])
        scores = tf.clip_by_value(given["scores"], 1 - _SUREST, _SUREST)[..., None]
        own = tf.one_hot(given["labels"], len(scene.detector.classes), True, False)
        logits = tf.where(own, tf.math.log(scores), IMPOSSIBLE)
        return Proposals(
            given["boxes"], given["valid"], tf.concat([tf.math.log1p(-scores), logits], axis=-1)
        )


def nothing_given(count: int) -> dict[str, tf.Tensor]:
    """The input "given" for one image without boxes."""
    return {
        "boxes": tf.zeros([1, count, 4]),
        "valid": tf.zeros([1, count], tf.bool),
        "labels": tf.zeros([1, count], tf.int32),
        "scores": tf.zeros([1, count]),
    }
