"""The clients and the batching config, read from the docs."""

import json
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

import numpy as np
import pytest
from serving_client import encode
from tensorflow_serving.apis import prediction_service_pb2_grpc

import ctx_tf

DOCS = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
REST, GRPC, LITERT = re.findall(r"```python\n(.*?)```", DOCS, re.S)
[BATCHING] = re.findall(r"```textproto\n(.*?)```", DOCS, re.S)
SERVER = shutil.which("tensorflow_model_server")


@pytest.fixture
def check_client(served, scenes, tmp_path, monkeypatch, capsys):
    photo = encode(scenes[1], "JPEG")
    (tmp_path / "photo.jpg").write_bytes(photo)
    monkeypatch.chdir(tmp_path)
    expected = served([photo])
    kept = expected["detection_scores"][0] >= expected["score_threshold"][0]

    def check(code):
        capsys.readouterr()
        exec(code, variables := {})
        boxes = np.array(variables["found"]["detection_boxes"])[kept]
        np.testing.assert_allclose(boxes, expected["detection_boxes"][0, kept], atol=0.05)
        names = [line.partition(" [")[0] for line in capsys.readouterr().out.splitlines()]
        assert names == [name.decode() for name in expected["detection_names"][0, kept]] != []

    return check


def test_the_grpc_client_against_a_session(check_client, served, monkeypatch):
    stub = SimpleNamespace(Predict=lambda request, timeout: served.send([request])[0])
    monkeypatch.setattr(prediction_service_pb2_grpc, "PredictionServiceStub", lambda _: stub)
    check_client(GRPC)


def test_the_litert_client_needs_no_tensorflow(trained, scenes, tmp_path):
    pytest.importorskip("ai_edge_litert")
    model = ctx_tf.load(trained, "int8")
    model.export(tmp_path / "export", "litert")
    scenes[1].resize((301, 210)).save(tmp_path / "photo.jpg")
    start = "import sys; sys.modules.update(tensorflow=None, keras=None, ctx_tf=None)\n"
    command = [sys.executable, "-c", f"{start}{LITERT}np.savez('found', **found)"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    [expected], found = model.predict([tmp_path / "photo.jpg"]), np.load(tmp_path / "found.npz")
    assert [line.partition(" [")[0] for line in printed.splitlines()] == expected.names != []
    np.testing.assert_allclose(found["boxes"][: len(expected)], expected.boxes, atol=1e-3)
    np.testing.assert_allclose(found["scores"][: len(expected)], expected.scores, atol=1e-5)
    items = json.loads((tmp_path / "export" / "model.json").read_text())["items"]
    for column, item in enumerate(items):
        assert list(found["verdicts"][: len(expected), column]) == list(expected.verdicts[item])
    assert items == list(expected.verdicts) != []


@pytest.fixture
def ports(exported, tmp_path):
    """The gRPC and REST ports of a server that has loaded the export."""
    with socket.create_server(("localhost", 0)) as a, socket.create_server(("localhost", 0)) as b:
        grpc, rest = a.getsockname()[1], b.getsockname()[1]
    (tmp_path / "batching.config").write_text(BATCHING)
    flags = [f"--port={grpc}", f"--rest_api_port={rest}", "--model_name=detector"]
    flags += [f"--model_base_path={exported.parent}", "--enable_batching=true"]
    flags += [f"--batching_parameters_file={tmp_path / 'batching.config'}"]
    with subprocess.Popen([SERVER, *flags]) as server:
        try:
            deadline = time.monotonic() + 300
            while not is_available(f"http://localhost:{rest}/v1/models/detector"):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.5)
            yield grpc, rest
        finally:
            server.kill()


def is_available(url):
    with suppress(OSError), urlopen(url, timeout=5) as reply:
        return b"AVAILABLE" in reply.read()
    return False


@pytest.mark.skipif(SERVER is None, reason="tensorflow_model_server is not on the PATH")
def test_both_clients_against_tf_serving(check_client, ports):
    check_client(GRPC.replace(":8500", f":{ports[0]}"))
    check_client(REST.replace(":8501", f":{ports[1]}"))
