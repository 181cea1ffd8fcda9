import io

import pytest
from PIL import Image
from serving_client import Loaded

from ctx_tf.cli.main import main
from ctx_tf.data.scenes import generate_scenes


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
