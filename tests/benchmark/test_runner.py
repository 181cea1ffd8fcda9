import functools
import json
import sys
from pathlib import Path

import pytest

from ctx_tf.benchmark import rows, runner, worker
from ctx_tf.benchmark.rows import Row, Side
from ctx_tf.cli.main import main

MOCK = Path(__file__).with_name("mock_peer.py")
PEER = [sys.executable, str(MOCK)]
OURS = [*PEER, "ours"]


@pytest.fixture
def measuring(tmp_path):
    with (tmp_path / "log").open("w") as log:
        yield runner.Runner(tmp_path, log, PEER, our_command=OURS)


@pytest.fixture
def side(tmp_path):
    def make(name, values, images="photos", **settings):
        options = {"values": values, "diary": str(tmp_path / "diary"), "name": name}
        return Side("given", {**options, "images": images}, len(values), **settings)

    return make


def test_sides_warm_up_then_take_turns_in_processes_of_their_own(measuring, side, tmp_path):
    ours, peer = side("a", [2, 4, 6]), side("b", [8, 10, 12], is_peer=True)
    once = side("c", [20])
    results = measuring.measure([Row("x/1", "", ours, peer), Row("x/2", "", once, peer)])
    assert (tmp_path / "diary").read_text() == "a0 b0 c0 " + "a0 b0 c0 b1 a1 a2 b2 "
    assert [result.values for result in results.values()] == [[1, 2, 3], [4, 5, 6], [10]]
    assert len({result.facts["pid"] for result in results.values()}) == 3
    assert results[peer].facts["images"] == str(tmp_path / "photos")
    assert 1e6 < results[peer].memory["host"] < 1e12
    assert measuring.versions == {"ours": "1.0", "peer": "1.0"}


def test_a_shared_process_has_no_peak_memory_and_turns_can_be_capped(measuring, side):
    first, second = (side(name, [2, 4, 6], process="both") for name in "ab")
    measuring.most_turns = 2
    results = measuring.measure([Row("x", "", first, second)])
    assert results[first].facts["pid"] == results[second].facts["pid"]
    assert (results[first].values, results[first].memory) == ([1, 2], {})


def test_a_side_that_fails_leaves_the_others_and_only_gpu_sides_see_a_gpu(
    measuring, side, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    ours, dying = side("a", [2, 4]), Side("dying", {}, is_peer=True)
    refusing = Side("refusing", {"gpu": True})
    results = measuring.measure([Row("x", "", ours, dying), Row("y", "", refusing)])
    assert (results[ours].values, results[ours].facts["gpus"]) == ([1, 2], "")
    assert "status 3" in results[dying].error
    assert results[refusing].error == "Sees 2."


def test_a_short_call_is_repeated_and_its_median_taken():
    turns, clock = [], iter([0, 0.01, 1, 1.02, 2, 2.3]).__next__
    assert worker.take_turn(worker.Case(turns.append, divisor=2), 7, clock) == pytest.approx(0.01)
    assert turns == [7, 7, 7]


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `benchmark` on given rows, with the mock for both workers."""
    monkeypatch.setattr(runner, "MATERIALS", ())
    monkeypatch.setattr(runner, "Runner", functools.partial(runner.Runner, our_command=OURS))
    monkeypatch.setattr(runner, "PEER_SCRIPT", MOCK)

    def run(table, *flags):
        monkeypatch.setattr(rows, "all_rows", lambda *_: table)
        status = main(["benchmark", f"--output_dir={tmp_path / 'out'}", *flags])
        return status, json.loads((tmp_path / "out" / "benchmark.json").read_text())

    return run


@pytest.mark.parametrize("has_peer", [True, False])
def test_the_command_prints_and_saves_our_side_with_or_without_a_peer(
    command, side, tmp_path, capsys, has_peer
):
    row = Row("cpu/a", "Work", side("a", [0.2]), side("b", [0.6], is_peer=True), 2)
    status, saved = command([row], *[f"--peer_python={sys.executable}"] * has_peer)
    cells = "300.0 ms | 3.00x | at least 2x | yes" if has_peer else "no peer |  | at least 2x | "
    assert status == 0
    assert f"| Work (`cpu/a`) | 100.0 ms | {cells} |" in capsys.readouterr().out
    assert saved["rows"][0]["met"] is (True if has_peer else None)
    assert ("peer" in saved["about"]) == has_peer
    names = {path.name for path in (tmp_path / "out").glob("[!.]*")}
    assert names == {"benchmark.json", "benchmark.log", "benchmark.md"}


def test_a_failed_row_fails_the_command_and_keeps_the_rest(command, side, capsys):
    table = [Row("cpu/a", "", Side("refusing", {})), Row("cpu/b", "", side("b", [4]))]
    status, saved = command(table)
    assert status == 1
    assert "cpu/a: Sees none." in capsys.readouterr().err
    assert [row["ours"]["values"] for row in saved["rows"]] == [[], [2]]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--rows=cpu/jpg", "names no row. Choose from: cpu/jpeg, cpu/people"),
        ("--rows=training", "need --data"),
        ("--folder_images=2", "at least 8"),
        ("--peer_python=no/python", "no/python: No such file"),
        (f"--peer_python={sys.executable}", "needs torch and torchvision"),
    ],
)
def test_mistakes_are_named_before_any_work(flag, message, tmp_path, capsys, monkeypatch):
    (script := tmp_path / "peer.py").write_text("import a_library_that_is_not_there")
    monkeypatch.setattr(runner, "PEER_SCRIPT", script)
    assert main(["benchmark", f"--output_dir={tmp_path}", flag]) == 1
    assert message in capsys.readouterr().err
