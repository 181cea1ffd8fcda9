"""The whole job from Python, and a context of the user's own through the commands."""

import json
import random
import subprocess
import sys
from pathlib import Path

import gin
import keras
import numpy as np
import PIL.Image
import pytest
import tensorflow as tf
from runs import arguments, train

import ctx_tf
from ctx_tf.data.images import read_image
from ctx_tf.data.synthetic.scenes import generate_scenes
from ctx_tf.hardware import Hardware
from ctx_tf.inference.predictor import Predictor
from ctx_tf.inference.tensorflow_backend import TensorFlowBackend
from ctx_tf.models import storage
from ctx_tf.reporting.explanation import draw_explanation

ROOT = Path(__file__).parents[1]


@gin.configurable
def hosts_setting(value=None):
    return value


def test_training_from_python_leaves_the_process_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    gin.bind_parameter("hosts_setting.value", mine := Path("no literal"))
    limit, state = PIL.Image.MAX_IMAGE_PIXELS, random.getstate()
    data, brief = generate_scenes(6, 2), ["base/Stage.epochs=0", "base/Stage.min_steps=2"]
    brief += ["train.stages=[@base/Stage()]", "Loop.validations=0"]
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = ctx_tf.train(data, ["gin/base.gin", "gin/demo.gin"], brief, "~/run")
        assert keras.config.dtype_policy().name == "mixed_float16"
    finally:
        keras.config.set_dtype_policy("float32")
    assert (hosts_setting(), PIL.Image.MAX_IMAGE_PIXELS) == (mine, limit)
    assert random.getstate() == state
    tf.random.set_seed(None)
    assert 0 <= tf.random.uniform([]) < 1  # It raises while op determinism is on.
    assert model.detector.compute_dtype == "float32"
    saved = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert model.evaluate(data)["proposals"] == model.metrics["proposals"] == saved["proposals"]


def test_each_frame_of_a_refilled_buffer_gets_its_own_detections(predictor, scenes):
    def frames():
        buffer = np.zeros((192, 256, 3), np.uint8)
        for scene in scenes:
            buffer[:] = scene
            yield buffer

    for found, expected in zip(predictor.predict(frames()), predictor.predict(scenes), strict=True):
        np.testing.assert_array_equal(found.boxes, expected.boxes)
        assert np.abs(read_image(found.image) - np.int16(expected.image)).mean() < 8


def test_batches_give_each_image_what_it_gets_alone(predictor, scenes):
    hardware = Hardware(tf.distribute.get_strategy(), batch_size=2)
    images = [*scenes[:3], b"no image", *scenes[3:5]]
    batched = Predictor(TensorFlowBackend(predictor.trained, hardware)).stream(images)
    for found, expected in zip(batched, predictor.stream(images), strict=True):
        assert type(found) is type(expected)
        if not isinstance(found, Exception):
            np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)


def test_the_keras_model_detects_what_predict_does(predictor, scenes):
    photo = np.array(scenes[1].resize((400, 333)))
    [expected], found = predictor.predict([photo], 0), predictor.detector(photo[None])
    np.testing.assert_allclose(found.boxes[found.valid], expected.boxes, atol=0.02)


def test_a_full_list_of_confident_detections_is_reported(trained, scenes, caplog):
    model = ctx_tf.load(trained)
    model.detector.selection.configure(max_detections=1)
    model.predict(scenes[1:2])
    assert "limit of 1 detections" in caplog.text


@pytest.mark.slow
def test_a_context_in_the_users_own_file_needs_no_edit_to_the_package(tmp_path):
    example, folder = ROOT / "examples" / "brightness.py", tmp_path / "run"
    assert len(example.read_text().splitlines()) < 40

    def run(command, *flags):
        script = ROOT / "scripts" / f"{command}.py"
        return subprocess.run([sys.executable, script, *flags], capture_output=True, text=True)

    params = [
        "Detector.contexts=[@Brightness()]",
        "Brightness.width=4",
        "Selection.score_floor=0.0",
    ]
    imports, model = f"--imports={example}", f"--model_dir={folder}"
    assert not run(*arguments(folder, "gin/lsc.gin", params=params), imports).returncode
    arrays, description = storage.read_model(folder)
    assert ["final", "brightness"] in description["run"]["parts"].values()
    assert arrays["brightness/dense/bias"].shape == (4,)
    assert arrays["brightness/dense/bias"].any()
    images = f"--images={folder}/scenes", f"--output_dir={tmp_path}/out"
    assert "--imports=brightness" in run("predict", model, *images).stderr
    assert not run("predict", model, *images, imports).returncode
    assert not run("export", model, imports).returncode
    rows = json.loads((tmp_path / "out" / "detections.json").read_text())
    serve = tf.saved_model.load(folder / "export" / "1").signatures["serving_default"]
    served = serve(inputs=tf.constant([(folder / "scenes" / rows[0]["file_name"]).read_bytes()]))
    assert float(served["detection_scores"][0, 0]) == pytest.approx(rows[0]["score"], abs=1e-4)


@pytest.mark.slow
def test_the_close_look_trains_explains_and_serves_its_verdicts(tmp_path, scenes):
    tiny = ["PersonContext.predictor=@CloseLook()", "Dinov2.pretrained=None", "Dinov2.width=12"]
    tiny += ["Dinov2.layers=(1,)", "CloseLook.grid=(6, 4)", "CloseLook.width=16"]
    tiny += [
        "CloseLook.max_people=4",
        "CloseLook.smallest_item=0",
        "add_ons/Stage.repeat_rare=True",
    ]
    steps = {"base": 150, "add_ons": 60, "context": 2, "links": 2}
    assert train(tmp_path, "gin/person.gin", steps=steps, scenes=(60, 4), params=tiny) == 0
    model = ctx_tf.load(tmp_path)
    assert model.detector.parts()["add_ons"].temperature != 1.1
    results = model.predict(scenes, 0, explain=True)
    serve = tf.saved_model.load(model.export()).signatures["image_tensor"]
    served = {name: x.numpy() for name, x in serve(inputs=tf.constant(np.stack(scenes))).items()}
    items = json.loads((tmp_path / "export/1/assets.extra/items.json").read_text())["items"]
    for row, result in enumerate(results):
        for name, own in ("p_lacks", result.p_lacks), ("verdicts", result.verdicts):
            expected = np.stack([own[item] for item in items], axis=-1)
            np.testing.assert_allclose(
                served[f"detection_{name}"][row, : len(result)], expected, atol=1e-3
            )
    judged = served["detection_p_lacks"][served["detection_verdicts"] >= 0]
    assert (judged != 0.5).any()
    assert draw_explanation(results[1].explanation).width > 256
