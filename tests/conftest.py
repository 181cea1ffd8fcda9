import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps the tests out of the user's feature cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def trained(tmp_path_factory, private_cache):
    """A model folder with both contexts, trained briefly on generated scenes."""
    from runs import train

    folder = tmp_path_factory.mktemp("trained") / "model"
    steps = {"base": 250, "prior": 20, "mil": 20, "add_ons": 20, "context": 20, "links": 20}
    assert train(folder, "gin/full.gin", steps=steps, scenes=(120, 16)) == 0
    return folder
