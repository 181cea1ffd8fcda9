"""Whole runs: the same weights whatever the replicas, workers and restarts."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from runs import arguments, train

from ctx_tf.models import storage
from ctx_tf.training.run_dir import CHECKPOINT_FILE
from ctx_tf.weights_file import read_arrays

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "scripts" / "train.py"
STEPS = {"base": 6, "prior": 3, "mil": 3, "add_ons": 3, "context": 4, "links": 3}
# Unlike Adam, SGD shows a gradient of the wrong size.
PARAMS = ["Stage.optimizer='sgd'", "Loop.checkpoint_seconds=0", "LinkLoss.iou=0.05"]
PARAMS += ["LinkLoss.person_threshold=0.0", "Stage.clip_norm=1.0"]
PARAMS += ["base/Stage.augmentation=@Augmentation()"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert train(folder, "gin/full.gin", steps=STEPS, params=PARAMS) == 0
    return folder


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*params, **environment):
        command = arguments(
            tmp_path / "run", "gin/full.gin", steps=STEPS, params=[*PARAMS, *params]
        )
        with (tmp_path / "log").open("a") as log:
            options = {"env": os.environ | environment, "stdout": log, "stderr": log}
            started.append(subprocess.Popen([sys.executable, SCRIPT, *command[1:]], **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
    print((tmp_path / "log").read_text()[-4000:])


def wait_for_checkpoint(folder, stage, process):
    while process.poll() is None:
        try:
            if read_arrays(folder / CHECKPOINT_FILE)[1]["stage"] == stage:
                return
        except FileNotFoundError:
            pass
        time.sleep(0.01)
    pytest.fail(f"The run ended before stage {stage}.")


def assert_same_model(folder, reference, tolerance):
    (found, _), (expected, _) = storage.read_model(folder), storage.read_model(reference)
    assert found.keys() == expected.keys()
    assert np.abs(expected["final/scores/kernel"]).max() > 10 * tolerance
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=0, atol=tolerance, err_msg=name)
    metrics = [json.loads((f / "metrics.json").read_text()) for f in (folder, reference)]
    assert metrics[0]["images"] == metrics[1]["images"]
    assert metrics[0]["AP50"] == pytest.approx(metrics[1]["AP50"], abs=0.01)


def test_two_replicas_make_the_updates_of_one(unbroken, start, tmp_path):
    assert start("choose_hardware.cpu_replicas=2").wait(600) == 0
    assert "2 CPU replica" in (tmp_path / "log").read_text()
    assert_same_model(tmp_path / "run", unbroken, 1e-6)


def test_two_workers_make_the_updates_of_one_and_outlive_a_kill(unbroken, start, tmp_path):
    def workers():
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
        tasks = [{"type": "worker", "index": index} for index in range(2)]
        return [start(TF_CONFIG=json.dumps({"cluster": cluster, "task": t})) for t in tasks]

    chief, other = workers()
    wait_for_checkpoint(tmp_path / "run", "base", chief)
    for worker in other, chief:
        worker.kill()
        worker.wait()
    assert [worker.wait(600) for worker in workers()] == [0, 0]
    assert_same_model(tmp_path / "run", unbroken, 1e-6)


def test_a_killed_or_terminated_run_resumes_to_the_same_weights(unbroken, start, tmp_path, capsys):
    folder = tmp_path / "run"
    process = start()
    wait_for_checkpoint(folder, "base", process)
    process.send_signal(signal.SIGSTOP)
    assert train(folder, "gin/full.gin", steps=STEPS, params=PARAMS) == 1
    assert "Another trainer is running" in capsys.readouterr().err
    process.send_signal(signal.SIGTERM)
    process.send_signal(signal.SIGCONT)
    assert process.wait(120) == 130

    process = start()
    wait_for_checkpoint(folder, "context", process)
    time.sleep(random.Random(0).uniform(0, 0.05))
    process.kill()
    process.wait()
    assert "Resuming stage 'base'" in (tmp_path / "log").read_text()

    assert train(folder, "gin/full.gin", steps=STEPS, params=PARAMS) == 0
    assert_same_model(folder, unbroken, 1e-7)


def test_python_exits_after_an_interrupted_call(tmp_path):
    params = ["Loop.checkpoint_seconds=0", "generate_scenes.train=12", "generate_scenes.val=2"]
    call = f"import ctx_tf; ctx_tf.train(None, 'gin/base.gin', {params}, {str(tmp_path)!r})"
    with subprocess.Popen([sys.executable, "-c", call], stderr=subprocess.DEVNULL) as process:
        try:
            wait_for_checkpoint(tmp_path, "base", process)
            process.terminate()
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("binding", "named"),
    [
        ("Rpn.count=40", "detector.proposer.count"),
        ("generate_scenes.seed=9", "differs in: data"),
        ("choose_roles.class_distances={'ball': 1}", "differs in: roles.class_distances.ball"),
    ],
)
def test_a_folder_with_another_run_is_refused(unbroken, capsys, binding, named):
    before = {path: path.read_bytes() for path in unbroken.glob("*.*")}
    assert train(unbroken, "gin/full.gin", steps=STEPS, params=[*PARAMS, binding]) == 1
    assert named in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in unbroken.glob("*.*")}


def test_the_control_from_a_context_run_is_the_control_from_scratch(unbroken, tmp_path, capsys):
    files, options = ("gin/full.gin", "gin/control.gin"), {"steps": STEPS, "params": PARAMS}
    assert train(tmp_path / "reused", *files, **options, flags=[f"--init_from={unbroken}"]) == 0
    log = capsys.readouterr().err
    assert "Stage 'base' is reused" in log
    assert "Stage 'context' is reused" not in log
    # Features computed afresh must give what cached ones give.
    assert (
        train(tmp_path / "fresh", *files, steps=STEPS, params=[*PARAMS, "FeatureCache.max_gb=0"])
        == 0
    )
    assert_same_model(tmp_path / "reused", tmp_path / "fresh", 1e-7)


def test_a_loss_that_overflows_is_named(tmp_path, capsys):
    params = ["FirstPassLoss.positive_weight=3e38"]
    assert train(tmp_path, "gin/base.gin", params=params) == 1
    assert "overflowed: the first_pass_class loss" in capsys.readouterr().err


@pytest.mark.parametrize("onednn", "01")
def test_ruined_weights_are_never_saved(start, tmp_path, onednn):
    """oneDNN's ReLU gives 0 for NaN, so the losses may stay finite."""
    params = "base/Stage.learning_rate=1e30", "Stage.weight_decay=0"
    assert start(*params, TF_ENABLE_ONEDNN_OPTS=onednn).wait(600) == 1
    assert "step 1 of stage 'base'. This overflowed: the weight" in (tmp_path / "log").read_text()
    assert not (tmp_path / "run" / CHECKPOINT_FILE).exists()
    assert max(np.abs(x).max() for x in storage.read_model(tmp_path / "run")[0].values()) < 100
