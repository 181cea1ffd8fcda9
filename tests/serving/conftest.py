import io

import pytest
from PIL import Image
from serving_client import Loaded

import ctx_tf
from ctx_tf.cli.main import main
from ctx_tf.data.scenes import generate_scenes
from ctx_tf.models import storage


@pytest.fixture(scope="session")
def predictor(trained):
    """Loaded as the pretrained model is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "PRETRAINED_DIR", trained)
        return ctx_tf.load()


@pytest.fixture
def predict(predictor, tmp_path, monkeypatch):
    """Runs the command in `tmp_path`, on a model that is already loaded and traced."""

    def run(*flags, model=predictor):
        monkeypatch.setattr(ctx_tf, "load", {None: model}.get)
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
    loaded = Loaded(exported)
    yield loaded
    loaded.close()


@pytest.fixture(scope="session")
def scenes():
    examples = generate_scenes(train=1, val=6).splits["val"]
    return [Image.open(io.BytesIO(example.source.read_bytes())) for example in examples]
