"""The record of one pass over a batch. `Detector.forward` states its steps.

B images, N regions, F features. All boxes are in canvas pixels.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from ctx_tf.layers import RoiPool
from ctx_tf.models.heads.box_head import BoxCoder, Head
from ctx_tf.models.trunks.base import Trunk
from ctx_tf.ops.matching import Truth
from ctx_tf.structures.tensors import (
    ContextOutput,
    HeadOutputs,
    PaddedDetections,
    Proposals,
    Regions,
    Tensors,
)

BASE_PARTS = ("trunk", "neck", "proposer", "head", "first_pass")


@dataclass(frozen=True)
class BaseDetector:
    """What proposers and contexts may use of the detector that they belong to."""

    classes: tuple[str, ...]
    person: str | None
    add_ons: tuple[str, ...]
    absence_classes: Mapping[str, str]
    canvases: tuple[tuple[int, int], ...]
    proposals: int
    """N."""
    trunk: Trunk
    pool: RoiPool
    head: Head
    coder: BoxCoder

    @property
    def items(self) -> tuple[str, ...]:
        """The add-ons that are things, and not marks of an absence."""
        return tuple(name for name in self.add_ons if name not in self.absence_classes.values())


@dataclass(frozen=True)
class Step:
    compute: Callable[[], Any]
    parts: Sequence[str]
    """The parts whose weights it uses."""
    cached: bool
    """Whether its result is worth storing while those parts are frozen."""
    reads: set[str] = field(default_factory=set)
    """The inputs and steps that it was seen to read."""


class ForwardPass:
    """The inputs and every step's result, as attributes.

    A step runs when its result is first read, and never if `inputs` already holds it. So a loss
    costs only the steps that it needs, and the feature cache skips the frozen ones.
    """

    image: tf.Tensor
    """uint8 [B, H, W, 3], each image at the top left of its canvas."""
    image_size: tf.Tensor
    """[B, 2] the (height, width) of each image on its canvas."""
    original_size: tf.Tensor
    """[B, 2] the same before resizing."""
    threshold: tf.Tensor
    """[B] the least score of a person who may own an object."""
    external_boxes: Tensors
    """"boxes" [B, N, 4], "valid", class indices "labels" and "scores", from outside the model."""
    truth: Truth
    features: list[tf.Tensor]
    """The trunk's maps, finest first."""
    last_features: tf.Tensor
    """The coarsest of them, which takes far less room in the cache."""
    pyramid: list[tf.Tensor]
    proposals: Proposals
    regions: Regions
    first_pass: HeadOutputs
    """Scores and boxes that know no context."""
    context_outputs: dict[str, ContextOutput]
    head_outputs: HeadOutputs
    selected: PaddedDetections
    """After NMS."""
    refined: PaddedDetections
    """With the boxes that contexts find by themselves."""
    linked: PaddedDetections
    """With owners, and the verdicts that follow from them."""
    judged: PaddedDetections
    """With the verdicts of a closer look."""
    detections: PaddedDetections
    """In the pixels of the original images."""

    def __init__(self, base: BaseDetector, inputs: Mapping[str, Any]) -> None:
        self.base = base
        self.seeds: tf.Tensor | None = inputs.get("seeds")
        """[B, 2] for each image's random draws in a training step. None everywhere else."""
        self.steps: dict[str, Step] = {}
        self.reads: set[str] = set()
        """What has been read from outside any step."""
        self._values, self._readers = dict(inputs), [self.reads]

    def step(
        self, name: str, compute: Callable[[], Any], parts: Sequence[str] = (), cached: bool = False
    ) -> None:
        """States a step, or replaces one that has not yet run."""
        self.steps[name] = Step(compute, parts, cached)

    def __contains__(self, name: str) -> bool:
        """Whether it has this input or result already."""
        return name in self._values

    def __getitem__(self, name: str) -> Any:
        self._readers[-1].add(name)
        if name not in self._values:
            self._readers.append(self.steps[name].reads)
            try:
                self._values[name] = self.steps[name].compute()
            finally:
                self._readers.pop()
        return self._values[name]

    def __getattr__(self, name: str) -> Any:
        if name not in ForwardPass.__annotations__:
            raise AttributeError(name)
        return self[name]

    def pool(self, boxes: tf.Tensor) -> tf.Tensor:
        """The pyramid pooled over boxes [B, N, 4], as [B, N, size, size, C]."""
        return self.base.pool(self.pyramid, boxes)

    def box_features(self, boxes: tf.Tensor) -> tf.Tensor:
        """fc7 [B, N, F] of any boxes."""
        return self.base.head(self.pool(boxes), self.seeds)
