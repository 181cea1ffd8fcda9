"""Models that were trained on boxes from files, in predict and in the export."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.io import savemat
from serving_client import Loaded, arrays_of, encode, request_for
from tensorflow_serving.apis import prediction_log_pb2

import ctx_tf
from ctx_tf.data.results import to_xywh
from ctx_tf.export import saved_model as export
from ctx_tf.export import signatures
from ctx_tf.export.box_inputs import BoxInputs
from ctx_tf.models import FileProposer, storage
from ctx_tf.weights_file import write_arrays

COUNT, SIZE = 20, (400, 330)
_rng = np.random.default_rng(0)
_corners = _rng.integers(0, 200, (30, 2))
BOXES = np.hstack([_corners, _corners + _rng.integers(20, 130, (30, 2))]).astype(np.float32)
CLASSES, SCORES = _rng.choice([1, 6], 30).astype(np.int32), _rng.random(30, np.float32)
YX = [1, 0, 3, 2]


def with_file_proposer(trained, folder, scored):
    arrays, description = storage.read_model(trained)
    proposer = keras.saving.serialize_keras_object(FileProposer(COUNT, scored))
    description["detector"]["config"]["proposer"] = proposer
    write_arrays(folder / storage.MODEL_FILE, arrays, description)
    return ctx_tf.load(folder)


@pytest.fixture(scope="module")
def plain(trained, tmp_path_factory):
    return with_file_proposer(trained, tmp_path_factory.mktemp("plain"), False)


def test_files_give_what_their_boxes_give(plain, predict, scenes, capsys):
    photo = scenes[1].resize(SIZE)
    Path("val").mkdir()
    photo.save("val/a.png")
    [expected] = plain.predict([np.array(photo)], 0, proposals=[BOXES])
    [same] = plain.predict([np.array(photo)], 0, proposals=[BOXES[:COUNT]])
    assert same.scores.tolist() == expected.scores.tolist() != []
    savemat("a.mat", {"boxes": BOXES[:, YX] + [1, 1, 0, 0]})
    rows = [{"image_id": "x", "file_name": "a.png", "bbox": b} for b in to_xywh(BOXES).tolist()]
    namesake = {"image_id": "x", "file_name": "train/a.png", "bbox": [50, 50, 90, 90], "score": 1}
    Path("boxes.json").write_text(json.dumps([namesake, *rows]))
    for flags, id_ in (
        (["--proposals=.", "--box_order=yxyx1"], 1),
        (["--proposals=boxes.json"], "x"),
    ):
        assert predict("--images=val", *flags, model=plain) == 0
        found = json.loads(Path("out/detections.json").read_text())
        assert [row["score"] for row in found] == expected.scores.tolist()
        assert {row["image_id"] for row in found} == {id_}
    assert predict("--images=val", model=plain) == 1
    assert "--proposals" in capsys.readouterr().err


def test_plain_boxes_keep_their_order_less_the_padding(plain):
    sent = BoxInputs(plain.detector, signatures.class_numbers(plain.categories))
    assert [spec.name for spec in sent.specs] == ["boxes"]
    boxes = np.vstack([[0, 0, 0, 0], [-9, -9, -1, -1], BOXES[:, YX]], dtype=np.float32)
    given = sent.external_boxes(
        tf.constant([[400, 400]]), tf.constant([[200, 100]]), tf.constant(boxes)
    )
    np.testing.assert_allclose(given["boxes"][0], BOXES[:COUNT] / [4, 2, 4, 2])
    assert given["valid"].numpy().all()


@pytest.mark.slow
def test_the_export_equals_predict_and_flags_bad_boxes(trained, scenes, tmp_path, monkeypatch):
    def decode(data, max_pixels):
        """The real one has tests of its own, and is slow to export."""
        return signatures.check(
            tf.io.decode_jpeg(data, 3, dct_method="INTEGER_ACCURATE"), max_pixels
        )

    monkeypatch.setattr(signatures, "decode", decode)
    predictor = with_file_proposer(trained, tmp_path, True)
    folder, photo = (
        export.export(predictor.trained, tmp_path),
        encode(scenes[1].resize(SIZE), "JPEG"),
    )
    boxes = np.vstack([BOXES[:-2], [300, -20, 450, 90], [0, 0, 0, 0]], dtype=np.float32)
    record = {"boxes": boxes, "scores": SCORES, "category_ids": CLASSES}
    [expected] = predictor.predict([photo], 0, proposals=[record])

    def request(count, **inputs):
        made = request_for([photo] * count)
        for name, value in inputs.items():
            made.inputs[name].CopyFrom(tf.make_tensor_proto(value))
        return made

    inputs = {"boxes": boxes[:, YX], "classes": CLASSES, "scores": SCORES}
    batch = {name: np.stack([x] * 5) for name, x in inputs.items()}
    batch["classes"][0, -1] = -1
    batch["boxes"][1, 0, 0], batch["classes"][2, 0], batch["scores"][3, 0] = np.nan, 99, 2
    batch["boxes"][4] = 0
    records = tf.data.TFRecordDataset(str(folder / export.WARMUP_FILE)).as_numpy_iterator()
    requests = [
        request(5, **batch),
        request(1, **{name: x[:1, :0] for name, x in batch.items()}),
        request(1, boxes=batch["boxes"][:1], classes=CLASSES[None, :3], scores=SCORES[None]),
        *(prediction_log_pb2.PredictionLog.FromString(x).predict_log.request for x in records),
    ]
    served = Loaded(folder)
    try:
        found, no_boxes, too_few, *warm = map(arrays_of, served.send(requests))
    finally:
        served.close()
    assert found["status"].tolist() == [0, 5, 5, 5, 0]
    assert found["num_detections"].tolist() == [len(expected), 0, 0, 0, 0]
    real = 0, slice(len(expected))
    np.testing.assert_allclose(found["detection_scores"][real], expected.scores, atol=1e-5)
    np.testing.assert_allclose(found["detection_boxes"][real][:, YX], expected.boxes, atol=1e-3)
    assert found["detection_classes"][real].tolist() == expected.category_ids
    assert found["detection_attached_to"][real].tolist() == expected.attached_to.tolist()
    assert (expected.attached_to >= 0).any()
    answers = [(x["status"][0], x["num_detections"][0]) for x in (no_boxes, too_few, *warm)]
    assert answers == [(0, 0), (5, 0), (0, 1), (0, 1)]
