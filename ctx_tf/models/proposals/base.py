"""The one shape that every proposer has."""

from ctx_tf.layers.base import Part
from ctx_tf.models.forward_pass import BaseDetector, ForwardPass
from ctx_tf.structures.tensors import Proposals


class Proposer(Part):
    """Gives the candidate boxes of an image.

    Attributes:
        count: The number of proposals, padding included.
        cached: Whether they cost so much that training should store them.
        takes_boxes: Whether it reads the input "external_boxes".
    """

    default_name = "proposer"
    count: int
    cached = takes_boxes = False

    def attach(self, base: BaseDetector) -> None:
        """Takes what it needs to know of the detector."""

    def propose(self, forward: ForwardPass) -> Proposals:
        raise NotImplementedError
