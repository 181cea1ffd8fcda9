import io
import os
import random

import pytest
from PIL import Image

import ctx_tf
from ctx_tf.cli.main import main

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps the tests out of the user's feature cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded_weights():
    """Keras's initializers draw their seeds from `random`. `building` has the low ones."""
    random.seed(100)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, private_cache):
    """A model folder with both contexts, trained briefly on generated scenes."""
    from runs import train

    folder = tmp_path_factory.mktemp("trained") / "model"
    steps = {"base": 250, "prior": 20, "mil": 20, "add_ons": 20, "context": 20, "links": 20}
    assert train(folder, "gin/full.gin", steps=steps, scenes=(120, 16)) == 0
    return folder


@pytest.fixture(scope="session")
def predictor(trained):
    """Loaded as the pretrained model is."""
    from ctx_tf import api

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "PRETRAINED_DIR", trained)
        return ctx_tf.load()


@pytest.fixture
def predict(predictor, tmp_path, monkeypatch):
    """Runs the command in `tmp_path`, on a model that is already loaded and traced."""

    def run(*flags, model=predictor):
        monkeypatch.setattr(ctx_tf, "load", lambda *_, **__: model)
        return main(["predict", "--output_dir=out", *flags])

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture(scope="session")
def exported(trained, tmp_path_factory):
    """A version folder, made by the command."""
    export_dir = tmp_path_factory.mktemp("serving") / "my export"
    flags = [f"--model_dir={trained}", f"--export_dir={export_dir}", "--max_megapixels=13"]
    assert main(["export", *flags]) == 0
    return export_dir / "1"


@pytest.fixture(scope="session")
def served(exported):
    from serving_client import Loaded

    loaded = Loaded(exported)
    yield loaded
    loaded.close()


@pytest.fixture(scope="session")
def scenes():
    from ctx_tf.data.synthetic.scenes import generate_scenes

    examples = generate_scenes(train=1, val=6).splits["val"]
    return [Image.open(io.BytesIO(example.source.read_bytes())) for example in examples]
