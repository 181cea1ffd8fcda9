"""The one shape that every trunk has."""

from ctx_tf.layers.base import Part


class Trunk(Part):
    """`call` takes images [B, H, W, 3] from 0 to 255, and gives a list of maps, finest first.

    Attributes:
        strides: Pixels a cell for each map, doubling from one to the next.
    """

    default_name = "trunk"
    strides: tuple[int, ...]

    def fold(self) -> None:
        """Prepares the weights for inference. They must not be trained or loaded afterwards."""
