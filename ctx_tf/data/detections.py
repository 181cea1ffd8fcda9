"""What a detector found in one image. D is the number of detections."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.dataset import Id


@dataclass(frozen=True, eq=False)
class Detections:
    """Detections in falling order of score, in the pixels of the upright image."""

    boxes: NDArray[np.floating]
    """[D, 4] as (x1, y1, x2, y2)."""
    scores: NDArray[np.floating]
    category_ids: list[Id]
    names: list[str]
    attached_to: NDArray[np.int32]
    """[D] index of the person who wears or holds each object, or -1."""
    attachment_scores: NDArray[np.floating]
    """[D] confidence in each link, and 0 where there is none."""

    def __len__(self) -> int:
        return len(self.scores)

    def above(self, threshold: float) -> "Detections":
        """The detections that score at least `threshold`, less the links to those left out."""
        count = int(np.sum(self.scores >= threshold))
        linked = self.attached_to[:count] < count
        return Detections(
            self.boxes[:count],
            self.scores[:count],
            self.category_ids[:count],
            self.names[:count],
            np.where(linked, self.attached_to[:count], -1).astype(np.int32),
            np.where(linked, self.attachment_scores[:count], 0.0),
        )
