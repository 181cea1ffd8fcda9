"""The model that ships in the package."""

import matplotlib.cbook
import pytest

import ctx_tf
from ctx_tf.errors import UserError
from ctx_tf.files import PRETRAINED_DIR
from ctx_tf.models import storage


def test_the_file_is_small_and_pins_the_weights_that_it_leaves_out():
    arrays, description = storage.read_model(PRETRAINED_DIR)
    assert (PRETRAINED_DIR / storage.MODEL_FILE).stat().st_size < 15e6
    assert description["left_out"] == ["trunk", "proposer"]
    for part in description["left_out"]:
        assert not [name for name in arrays if name.startswith(part)]
        source = description["detector"]["config"][part]["config"]["pretrained"]
        assert len(source.partition("@")[2]) == 40


def test_it_knows_which_coco_photos_it_has_seen():
    seen = storage.read_model(PRETRAINED_DIR)[1]["run"]["trained_on"]["coco_ids"]
    assert len(seen) == 2002


@pytest.mark.slow
def test_it_finds_a_person_and_her_tie():
    try:
        model = ctx_tf.load()
    except UserError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip("The Hugging Face hub cannot be reached.")
    [found] = model.predict([matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)])
    assert found.names[0] == "person"
    assert found.attached_to[found.names.index("tie")] == 0
