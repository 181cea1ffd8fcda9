"""What a detector found in one image. D is the number of detections."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Id = int | str
"""An id as the user wrote it."""

NO_OWNER = -1


class Verdict(IntEnum):
    """Whether a person has an item. Files and records spell it in lower case."""

    NONE = -1
    """The detection is no person."""
    HAS = 0
    LACKS = 1
    UNSURE = 2


@dataclass(frozen=True, eq=False)
class Detections:
    """One image's detections, in the pixels of the upright image."""

    boxes: NDArray[np.floating]
    """[D, 4] as (x1, y1, x2, y2)."""
    scores: NDArray[np.floating]
    category_ids: list[Id]
    names: list[str]
    attached_to: NDArray[np.int32]
    """[D] index of the person who wears or holds each object, or -1."""
    attachment_scores: NDArray[np.floating]
    """[D] confidence in each link, and 0 where there is none."""
    p_lacks: Mapping[str, NDArray[np.floating]] = field(default_factory=dict)
    """By item, [D] the probability that each person lacks it, and 0 for other detections."""
    verdicts: Mapping[str, NDArray[np.int32]] = field(default_factory=dict)
    """By item, [D] each detection's `Verdict`."""

    def __len__(self) -> int:
        return len(self.scores)

    def above(self, threshold: float) -> Self:
        """The detections that score at least `threshold`, less the links to those left out."""
        return self.select(np.flatnonzero(self.scores >= threshold))

    def select(self, indices: NDArray[Any]) -> Self:
        """The detections at `indices`, in that order, less the links to those left out."""
        places = np.full(len(self) + 1, NO_OWNER, np.int32)
        places[indices] = np.arange(len(indices))
        owners = places[self.attached_to[indices]]
        return replace(
            self,
            boxes=self.boxes[indices],
            scores=self.scores[indices],
            category_ids=[self.category_ids[index] for index in indices],
            names=[self.names[index] for index in indices],
            attached_to=owners,
            attachment_scores=np.where(owners == NO_OWNER, 0.0, self.attachment_scores[indices]),
            p_lacks={item: values[indices] for item, values in self.p_lacks.items()},
            verdicts={item: values[indices] for item, values in self.verdicts.items()},
        )
