import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from serving_client import arrays_of, encode, request_for, with_orientation
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

from ctx_tf.cli.main import main
from ctx_tf.data.images import read_image
from ctx_tf.errors import UserError
from ctx_tf.export import saved_model as export
from ctx_tf.models import storage

SIZES = [(256, 192), (640, 480), (301, 333), (200, 131), (1024, 700), (480, 640)]
UNDO_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@pytest.fixture(scope="module")
def files(scenes):
    formats = ["PNG", "JPEG", "WEBP", "BMP", "JPEG", "JPEG"]
    return [
        encode(scene.resize(size), format_)
        for scene, size, format_ in zip(scenes, SIZES, formats, strict=True)
    ]


@pytest.fixture(scope="module")
def alone(served, files):
    """The answer to each file in a request of its own."""
    return [rows(served([file]))[0] for file in files]


def rows(outputs):
    return [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]


def test_it_gives_the_detections_of_predict(predictor, files, alone):
    predictions = list(predictor.stream(files, predictor.threshold))
    for expected, found in zip(predictions, alone, strict=True):
        real = slice(found["num_detections"])
        assert found["num_detections"] == len(expected) > 0
        np.testing.assert_allclose(found["detection_scores"][real], expected.scores, atol=1e-4)
        boxes = found["detection_boxes"][real][:, [1, 0, 3, 2]]
        np.testing.assert_allclose(boxes, expected.boxes, atol=0.02)
        assert found["detection_classes"][real].tolist() == expected.category_ids
        assert [name.decode() for name in found["detection_names"][real]] == expected.names
        np.testing.assert_array_equal(found["detection_attached_to"][real], expected.attached_to)
        np.testing.assert_allclose(
            found["detection_attachment_scores"][real], expected.attachment_scores, atol=1e-4
        )
        for place, item in enumerate(predictor.detector.items):
            assert found["detection_verdicts"][real, place].tolist() == [*expected.verdicts[item]]
            p_lacks = found["detection_p_lacks"][real, place]
            np.testing.assert_allclose(p_lacks, expected.p_lacks[item], atol=1e-4)
        size = list(expected.image.shape[:2])
        assert found["image_info"].tolist() == [size, size, [1, 1], [0, 0]]
        assert found["score_threshold"] == np.float32(predictor.threshold)
    assert any((own.attached_to >= 0).any() for own in predictions)


def test_bad_inputs_are_flagged_and_change_nothing_else(served, files, alone):
    png, jpeg = files[:2]
    bad = {
        b"": 1,
        b"not an image": 2,
        encode(Image.new("1", (4000, 3300)), "PNG"): 3,
        jpeg[: len(jpeg) // 2]: 4,
        png[:200] + bytes(20) + png[220:]: 4,
    }
    batch = [item for pair in zip(files, bad, strict=False) for item in pair]
    answers = rows(served(batch))
    np.testing.assert_equal(answers[::2], alone[: len(bad)])
    for answer, status in zip(answers[1::2], bad.values(), strict=True):
        assert (answer["status"], answer["num_detections"]) == (status, 0)
        assert not answer["detection_scores"].any()
        assert set(answer["detection_attached_to"]) == set(answer["detection_classes"]) == {-1}


def test_tensors_give_what_their_files_give(served, files, alone):
    pixels = read_image(files[1])
    mirrored, same = rows(served(np.stack([pixels[:, ::-1], pixels])))
    np.testing.assert_equal(same, alone[1])
    assert not np.array_equal(mirrored["detection_boxes"], same["detection_boxes"])


def test_odd_shapes(served):
    for shape, status in ((1, 1), 0), ((1, 3000), 0), ((3000, 1), 0), ((0, 5), 1), ((3700,) * 2, 3):
        [found] = rows(served(np.zeros([1, *shape, 3], np.uint8)))
        assert found["status"] == status
        assert np.all((found["detection_boxes"] >= 0) & (found["detection_boxes"] <= shape * 2))
    for nothing in [], np.zeros([0, 8, 8, 3], np.uint8):
        assert {len(output) for output in served(nothing).values()} == {0}


def test_a_photo_in_each_orientation_gives_the_upright_detections(served, scenes):
    """Turning a JPEG's pixels before it is compressed changes them a little. PNG is exact."""
    photo = scenes[1].resize((1024, 768))
    stored = [photo, *map(photo.transpose, UNDO_ORIENTATION.values())]
    for format_, options in ("PNG", {"compress_level": 1}), ("JPEG", {"quality": 95}):
        files = [
            encode(image, format_, exif=with_orientation(tag, "<>"[tag % 2]), **options)
            for tag, image in enumerate(stored, 1)
        ]
        upright = [read_image(file) if format_ == "JPEG" else photo for file in files]
        assert np.abs(np.array(upright, np.int16) - photo).mean() < 2
        np.testing.assert_equal(served(files), served(np.stack(upright)))


def test_threads_get_the_answers_of_single_calls_in_flat_memory(served, files, alone):
    count, rounds = int(os.environ.get("SERVING_REQUESTS", "100")), 5
    files, alone = [*files, files[1][:900]], [*alone, *rows(served([files[1][:900]]))]
    rng, megabytes = np.random.default_rng(0), []
    for _ in range(rounds):
        batches = [rng.choice(len(files), rng.integers(1, 4)) for _ in range(count // rounds)]
        requests = [request_for([files[i] for i in batch]) for batch in batches]
        for batch, response in zip(batches, served.send(requests, threads=8), strict=True):
            np.testing.assert_equal(rows(arrays_of(response)), [alone[i] for i in batch])
        megabytes.append(round(served.megabytes()))
    print(f"Resident MB after each {count // rounds} requests: {megabytes}")
    assert megabytes[-1] < 1.15 * max(megabytes[:2])


def test_the_warmup_requests_run(served, exported):
    records = tf.data.TFRecordDataset(str(exported / export.WARMUP_FILE)).as_numpy_iterator()
    requests = [prediction_log_pb2.PredictionLog.FromString(x).predict_log.request for x in records]
    assert [r.model_spec.signature_name for r in requests] == ["serving_default", "image_tensor"]
    assert [arrays_of(answer)["status"].tolist() for answer in served.send(requests)] == [[0], [0]]


def test_it_is_a_plain_graph_with_the_weights_once(trained, exported):
    saved = saved_model_pb2.SavedModel.FromString((exported / "saved_model.pb").read_bytes())
    [meta] = saved.meta_graphs
    functions = meta.graph_def.library.function
    nodes = [*meta.graph_def.node, *(node for f in functions for node in f.node_def)]
    assert not [node.op for node in nodes if "PyFunc" in node.op or "Xla" in node.op]
    assert not any(x.attr["_XlaMustCompile"].b for x in [*nodes, *functions])
    assert sum(any(node.op == "Conv2D" for node in f.node_def) for f in functions) == 1
    for name in "serving_default", "image_tensor":
        for output in meta.signature_def[name].outputs.values():
            assert output.dtype in (tf.float32, tf.int32, tf.string)
            batch, *rest = (dim.size for dim in output.tensor_shape.dim)
            assert batch == -1 and -1 not in rest

    arrays, description = storage.read_model(trained)
    weights = sum(array.nbytes for array in arrays.values())
    stored = sum(path.stat().st_size for path in (exported / "variables").iterdir())
    constants = sum(node.ByteSize() for node in nodes if node.op == "Const")
    assert 0.9 * weights < stored + constants < 1.3 * weights
    classes = json.loads((exported / export.CLASSES_FILE).read_text())
    assert classes == [{"class": c["id"], **c} for c in description["categories"]]


def test_only_the_version_is_left_and_others_may_read_it(exported):
    assert list(exported.parent.iterdir()) == [exported]
    assert exported.stat().st_mode == exported.parent.stat().st_mode


def test_versions_count_on_and_never_clash(tmp_path):
    for name in "9", "0010", "old", ".partial-99", "v12":
        (tmp_path / "export" / name).mkdir(parents=True)
    for index in range(16):
        (tmp_path / f"staged{index}" / str(index)).mkdir(parents=True)
    with ThreadPoolExecutor(8) as pool:
        staged = [tmp_path / f"staged{index}" for index in range(16)]
        versions = list(pool.map(export.publish, staged, [tmp_path / "export"] * 16))
    assert sorted(int(version.name) for version in versions) == list(range(11, 27))
    assert all((version / str(index)).is_dir() for index, version in enumerate(versions))


def test_a_full_disk_leaves_no_version(tmp_path, monkeypatch):
    def write(model, folder, max_pixels):
        (folder / "variables").mkdir(parents=True)
        raise tf.errors.ResourceExhaustedError(None, None, "No space left on device")

    monkeypatch.setattr(export, "_write", write)
    with pytest.raises(UserError, match="No space left"):
        export.export(None, tmp_path)
    assert not list(tmp_path.iterdir())


def test_mistakes(exported, tmp_path, capsys):
    assert main(["export", f"--model_dir={tmp_path}"]) == 1
    assert "not a model folder" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="folder above"):
        export.export(None, exported)


def test_without_a_model_dir_the_pretrained_model_goes_to_runs(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("ctx_tf.api.PRETRAINED_DIR", trained)
    monkeypatch.setattr(
        export,
        "_write",
        lambda model, folder, _: (folder / str(model.detector.threshold)).mkdir(parents=True),
    )
    monkeypatch.chdir(tmp_path)
    assert main(["export"]) == 0
    threshold = json.loads((trained / "metrics.json").read_text())["threshold"]
    assert (tmp_path / "runs" / "export" / "1" / str(threshold)).is_dir()
