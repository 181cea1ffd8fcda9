"""Proposals that come with each image. B images, N proposals, K classes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from ctx_tf.data.dataset import Category, Example
from ctx_tf.data.proposals import with_proposals
from ctx_tf.errors import UserError
from ctx_tf.models.forward_pass import ForwardPass
from ctx_tf.models.proposals.base import Proposer
from ctx_tf.settings import Count, configurable
from ctx_tf.structures.tensors import Proposals

IMPOSSIBLE = -1e4
"""The logit of a class that a box cannot have."""
_SUREST = 1 - 1e-6


@configurable
class FileProposer(Proposer):
    """Boxes from files, such as MCG's or another detector's.

    Args:
        count: The most boxes an image, best first.
        scored: The boxes are another detector's results, each with its class and score.
    """

    takes_boxes = True

    def __init__(self, count: Count = 2000, scored: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.count, self.scored = count, scored

    def propose(self, forward: ForwardPass) -> Proposals:
        if self.scored:
            return scored_proposals(forward)
        return Proposals(forward.external_boxes["boxes"], forward.external_boxes["valid"])


class ProposalFiles(NamedTuple):
    """The user's --proposals and --box_order, which a FileProposer needs and no other takes."""

    paths: Sequence[Path] = ()
    box_order: str | None = None

    def add_to(
        self,
        examples: Sequence[Example],
        proposer: Proposer,
        categories: Sequence[Category],
        splits: Mapping[str, Sequence[Example]],
    ) -> Sequence[Example]:
        if not isinstance(proposer, FileProposer):
            if self.paths or self.box_order:
                raise UserError(
                    "This model makes its own proposals. --proposals and --box_order are for one"
                    " with `Detector.proposer = @FileProposer()`."
                )
            return examples
        if not self.paths:
            if all(example.proposals is not None for example in examples):
                return examples
            kinds = "" if proposer.scored else "a folder of .mat files or "
            raise UserError(
                f"This model takes its boxes from files. Pass {kinds}a COCO results file as"
                " --proposals."
            )
        options = {"scored": proposer.scored, "box_order": self.box_order, "count": proposer.count}
        return with_proposals(examples, self.paths, categories, splits=splits, **options)  # type: ignore[arg-type]


def scored_proposals(forward: ForwardPass) -> Proposals:
    """The external boxes, each of which can be only its own class or background."""
    external = forward.external_boxes
    scores = tf.clip_by_value(external["scores"], 1 - _SUREST, _SUREST)[..., None]
    own = tf.one_hot(external["labels"], len(forward.base.classes), True, False)
    logits = [tf.math.log1p(-scores), tf.where(own, tf.math.log(scores), IMPOSSIBLE)]
    return Proposals(external["boxes"], external["valid"], tf.concat(logits, axis=-1))
