import numpy as np
import pytest

from ctx_tf.errors import UserError
from ctx_tf.models.trunks.dinov2 import Dinov2

# From `transformers` 5.27's Dinov2Model on the same crop: four channels in each corner cell.
CORNERS = [
    [[0.146, -0.371, -0.473, 2.651], [0.818, -3.241, -1.274, -0.664]],
    [[-1.349, 0.305, -0.692, 1.765], [-1.559, -1.908, -0.165, -1.199]],
]


@pytest.mark.slow
def test_the_port_gives_the_references_tokens():
    crop = np.random.default_rng(0).integers(256, size=(1, 28, 21, 3)).repeat(8, 1).repeat(8, 2)
    trunk = Dinov2(layers=(6, 9))
    trunk(crop)
    try:
        trunk.load_pretrained()
    except UserError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip("The Hugging Face hub cannot be reached.")
    np.testing.assert_allclose(trunk(crop)[0].numpy()[0, ::15, ::11, ::200], CORNERS, atol=1e-3)
