"""A model in int8, from the choice of it to its scores. The trained model is converted once."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from detectors import CLASSES, close_look, small_detector
from PIL import Image

import ctx_tf
from ctx_tf import processor
from ctx_tf.cli.main import main
from ctx_tf.data.attachments import Roles
from ctx_tf.data.dataset import Category
from ctx_tf.data.images import read_image
from ctx_tf.data.inputs import image_inputs
from ctx_tf.data.synthetic.scenes import generate_scenes
from ctx_tf.errors import UserError
from ctx_tf.files import cache_folder
from ctx_tf.inference.padded import unpad
from ctx_tf.inference.result import jpeg
from ctx_tf.models import Context, ContextOutput, FileProposer, storage
from ctx_tf.precision import auto, saved, trials

ROOT = Path(__file__).parents[2]
SCENES = generate_scenes(train=1, val=12)
VAL = SCENES.splits["val"]

pytestmark = pytest.mark.skipif(not saved.has_litert(), reason="LiteRT has no wheel here.")


@pytest.fixture(scope="module")
def int8(trained):
    return ctx_tf.load(trained, "int8")


@pytest.fixture
def folder(trained, int8, tmp_path, monkeypatch):
    """A copy of the model, which `auto` takes for large enough, on a CPU without bfloat16."""
    shutil.copytree(cache_folder() / "models", tmp_path / "ctx_tf" / "models")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(auto, "FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(auto, "_has_gpu", lambda: False)
    monkeypatch.setattr(processor, "has_fast_bfloat16", lambda: False)
    return shutil.copytree(trained, tmp_path / "model")


def record(folder, **trials):
    content = {"model": saved.SavedDetector(folder).digest, **trials}
    (folder / auto.RECORD_FILE).write_text(json.dumps(content))


def test_a_small_model_stays_in_float32_and_training_says_so(trained, predictor):
    assert predictor.precision == "float32"
    assert not (trained / auto.RECORD_FILE).exists()
    assert json.loads((trained / "metrics.json").read_text())["precision"] == "float32"


def test_int8_finds_what_float32_does(int8, predictor, scenes):
    pairs = list(zip(int8.predict(scenes, 0), predictor.predict(scenes, 0), strict=True))
    assert 0.9 < trials.agreement(pairs) < 1
    assert any((own.attached_to >= 0).any() for own, _ in pairs)
    assert pairs[0][0].verdicts.keys() == pairs[0][1].verdicts.keys()


def test_training_records_the_loss_and_auto_follows_it(folder, predictor):
    exact = [unpad(x["detections"], predictor.categories) for x in predictor.detect(VAL, "")]
    auto.record_precision(folder, VAL, exact)
    trial = json.loads((folder / auto.RECORD_FILE).read_text())["int8"]
    low, full = (ctx_tf.load(folder, p).evaluate(SCENES, split="val") for p in ("int8", "float32"))
    names = [SCENES.categories[label].name for example in VAL for label in example.labels]
    lost = [full["per_class"][name]["AP50"] - low["per_class"][name]["AP50"] for name in names]
    assert trial["AP50_lost"] == pytest.approx(sum(lost) / len(lost), abs=1e-6)
    assert (low["precision"], full["precision"]) == ("int8", "float32")
    assert low.keys() == full.keys()
    assert full["add_on_predictor"]["AP10"] > 0
    assert low["add_on_predictor"]["AP10"] > 0
    assert low["add_on_predictor"]["AP10"] == pytest.approx(
        full["add_on_predictor"]["AP10"], abs=0.05
    )
    assert low["proposals"]["AR"] == pytest.approx(full["proposals"]["AR"], abs=0.05)
    assert ctx_tf.load(folder).precision == ("int8" if trial["kept"] else "float32")


def test_auto_takes_the_first_precision_that_passed(folder, monkeypatch):
    record(folder, int8={"kept": False}, bfloat16={"kept": True})
    assert ctx_tf.load(folder).precision == "float32"
    monkeypatch.setattr(processor, "has_fast_bfloat16", lambda: True)
    assert ctx_tf.load(folder).precision == "bfloat16"
    record(folder, int8={"kept": True})
    assert ctx_tf.load(folder).precision == "int8"
    monkeypatch.setattr(auto, "_has_gpu", lambda: True)
    assert ctx_tf.load(folder).precision == "float32"


def test_an_unchecked_model_is_compared_with_float32_once(folder, tmp_path, monkeypatch):
    scored = [tmp_path / example.file_name for example in VAL]
    for path, example in zip(scored, VAL, strict=True):
        path.write_bytes(example.source.read_bytes())
    (folder / trials.IMAGE_PATHS).write_text(json.dumps(list(map(str, scored))))
    (folder / auto.RECORD_FILE).write_text('{"model": "other weights", "int8": {"kept": false}}')
    assert ctx_tf.load(folder).precision == "int8"
    monkeypatch.delattr(trials, "without_labels")
    assert ctx_tf.load(folder).precision == "int8"


def test_a_model_that_does_not_convert_still_predicts(folder, scenes, monkeypatch):
    def refuse(_):
        raise UserError("LiteRT cannot run it.")

    record(folder, int8={"kept": True})
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    monkeypatch.setattr(saved, "convert", refuse)
    assert ctx_tf.load(folder).precision == "float32"
    with pytest.raises(UserError, match="LiteRT cannot"):
        ctx_tf.load(folder, "int8")
    with pytest.raises(UserError, match="one of auto, float32"):
        ctx_tf.load(folder, "float16")


def test_the_command_then_starts_without_tensorflow(folder, int8, tmp_path):
    record(folder, int8={"kept": True})
    heavy = "{'tensorflow', 'keras', 'gin', 'scipy.stats', 'scipy.spatial'}"
    code = "import sys; from ctx_tf.cli.main import main; status = main();"
    code += f" sys.exit(status or sorted({heavy} & sys.modules.keys()) or 0)"
    image, out = min((folder / "scenes").iterdir()), tmp_path / "out"
    flags = f"--model_dir={folder}", f"--images={image}", f"--output_dir={out}"
    command = ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-c", code, "predict", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Running in int8" in done.stderr
    rows = json.loads((out / "detections.json").read_text())
    assert [row["score"] for row in rows] == int8.predict([image], 0)[0].scores.tolist()


@pytest.mark.parametrize("name", ["int8", "predictor"])
def test_threads_share_a_model(name, request, scenes):
    model = request.getfixturevalue(name)
    calls = [scenes[start:stop] for start, stop in [(0, 1), (1, 2), (2, 6), (0, 3), (5, 6)] * 4]
    alone = dict(zip(map(id, scenes), (model.predict([x], 0)[0] for x in scenes), strict=True))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda images: model.predict(images, 0), calls))
    for images, found in zip(calls, results, strict=True):
        for image, own in zip(images, found, strict=True):
            np.testing.assert_array_equal(own.scores, alone[id(image)].scores)
            np.testing.assert_array_equal(own.boxes, alone[id(image)].boxes)


def test_a_bad_image_keeps_its_place_in_a_stream(int8, scenes):
    kinds = [type(result) for result in int8.stream([scenes[0], b"no image", scenes[1]])]
    assert kinds == [ctx_tf.Result, UserError, ctx_tf.Result]
    assert int8.predict([]) == []


@pytest.mark.parametrize("shape", [(192, 256), (100, 256), (17, 31), (333, 207), (1, 500)])
def test_pillow_places_an_image_as_tensorflow_does(int8, shape):
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    expected = image_inputs(pixels, int8.backend.outline.canvases)
    for name, value in int8.backend.read(pixels)[1].items():
        np.testing.assert_allclose(value.astype(int), expected[name], atol=name == "image")


def test_a_large_jpeg_is_decoded_in_part_and_keeps_its_size(int8, scenes):
    photo = jpeg(scenes[1].resize((2051, 1533), Image.Resampling.BICUBIC))
    (part, reduced), (_, whole) = map(int8.backend.read, (photo, read_image(photo)))
    assert part is None
    assert reduced["original_size"].tolist() == [1533, 2051]
    assert np.abs(reduced["image"].astype(int) - whole["image"]).mean() < 1
    assert int8.predict([photo])[0].draw().size == (2051, 1533)


def test_tiles_and_explanations_load_the_detector(int8, predictor, scenes):
    [tiled], [whole] = int8.predict(scenes[1:2], 0, tile=256), int8.predict(scenes[1:2], 0)
    np.testing.assert_allclose(tiled.scores[:3], whole.scores[:3])
    [explained] = int8.predict(scenes[1:2], explain=True)
    assert explained.explanation and not whole.explanation
    np.testing.assert_allclose(explained.scores, predictor.predict(scenes[1:2])[0].scores, 1e-4)


@pytest.mark.parametrize("changes_weights", [False, True])
def test_a_changed_detector_replaces_the_converted_one(trained, int8, changes_weights):
    model = ctx_tf.load(trained, "int8")
    bias = model.detector.final.scores.bias
    assert model.precision == "int8"
    if changes_weights:
        bias.assign(bias + 1)
    else:
        model.detector.selection.configure(max_detections=1)
    assert model.precision == "float32"


def test_a_model_that_was_replaced_on_disk_is_not_mixed_with_the_old(folder):
    model = ctx_tf.load(folder, "int8")
    Path(shutil.copy(folder / "model.safetensors", folder / "new")).replace(
        folder / "model.safetensors"
    )
    with pytest.raises(UserError, match="has changed"):
        model.export()


def test_the_litert_export_is_the_file_that_predict_runs(trained, int8, tmp_path):
    flags = f"--model_dir={trained}", f"--export_dir={tmp_path}", "--format=litert"
    assert main(["export", *flags]) == 0
    assert (tmp_path / "model.tflite").read_bytes() == int8.backend.content
    with pytest.raises(UserError, match="max_megapixels"):
        int8.export(tmp_path, "litert", max_megapixels=1)


class Silent(Context):
    def call(self, forward):
        return ContextOutput()


@pytest.mark.slow
def test_a_model_with_a_part_of_ones_own_is_converted_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(auto, "FEWEST_WEIGHTS", 0)
    detector = small_detector(Silent(), close_look(), proposer=FileProposer(5))
    categories = tuple(Category(*pair) for pair in enumerate(CLASSES))
    roles, run = Roles("person", ("helmet", "vest")), {"finished": ["a"], "parts": {"a": []}}
    storage.save_model(storage.TrainedDetector(detector, categories, roles, run), tmp_path)
    plain, low = ctx_tf.load(tmp_path), ctx_tf.load(tmp_path, "int8")
    assert (plain.precision, low.precision) == ("float32", "int8")
    assert not list(tmp_path.glob("ctx_tf/models/*.safetensors"))
    pixels = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    boxes = [np.array([[5.0, 5, 40, 60], [50, 10, 90, 50]])]
    [own], [expected] = (model.predict([pixels], 0, proposals=boxes) for model in (low, plain))
    assert trials.agreement([(own, expected)]) > 0.9
