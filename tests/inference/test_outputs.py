import csv
import json
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from made_up_results import LACKS, ROLES, result, site
from PIL import Image
from scoring_cases import PERSON

from ctx_tf.errors import UserError
from ctx_tf.inference.outputs import PredictionWriter, Sources, find_sources, output_folder


def write(folder, results, names="abc"):
    sources = Sources({name: Path(name) for name in names}, {})
    with PredictionWriter(output_folder(folder), sources) as writer:
        writer.write(lambda _: iter(results))
    return writer


def read(folder):
    with (folder / "people.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.reader(file))
    return *(
        json.loads((folder / f"{n}.json").read_text()) for n in ("detections", "people")
    ), table


def test_ids_run_on_through_the_files_and_past_a_broken_image(tmp_path):
    writer = write(tmp_path, [site(), UserError("b is broken"), site()])
    rows, people, table = read(tmp_path)
    assert [(r["id"], r["image_id"]) for r in rows] == [(n + 1, 1 + n // 5 * 2) for n in range(10)]
    assert [r["attached_to"] for r in rows[5:]] == [None, 8, None, 8, None]
    assert [(p["id"], [i["id"] for i in p["items"]]) for p in people[2:]] == [(8, [7]), (10, [])]
    assert table[0][-3:] == ["score", "helmet_verdict", "helmet_p_lacks"]
    assert table[4] == ["c", "3", "10", "300.0", "100.0", "60.0", "200.0", "0.8", "lacks", "0.95"]
    assert writer.failures == ["b is broken"]
    assert [line.split(":")[0] for line in writer.summary()] == [
        "6 objects score 0.50 or more in 2 images",
        "2 of 4 lack helmet",
    ]
    assert sorted(p.name for p in tmp_path.glob("*.jpg")) == ["a.drawn.jpg", "c.drawn.jpg"]


def test_the_table_has_a_header_with_nobody_in_it(tmp_path):
    write(tmp_path, [result([], helmet=[])], "a")
    rows, people, [header] = read(tmp_path)
    assert (rows, people, header[-1]) == ([], [], "helmet_p_lacks")


def test_a_users_text_stays_text_in_a_spreadsheet(tmp_path):
    roles = replace(ROLES, required_items=("@hat",))
    found = result([(PERSON, (-2, 0, 9, 9), 0.9)], roles=roles, **{"@hat": [LACKS]})
    names = ["=1+1", "+a", "-a", " =a", 'é,"\n安']
    write(tmp_path, [found] * 5, names)
    header, *rows = read(tmp_path)[2]
    assert [row[0] for row in rows] == [*(f"'{name}" for name in names[:4]), names[4]]
    assert (header[-1], rows[0][3]) == ("'@hat_p_lacks", "-2.0")
    assert (tmp_path / "people.csv").read_bytes().startswith(b"\xef\xbb\xbf")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, MemoryError])
def test_a_stop_keeps_the_finished_images(tmp_path, stop):
    def results():
        yield site()
        if stop is MemoryError:
            raise stop
        signal.raise_signal(stop)
        yield from (site(), site())

    with pytest.raises(MemoryError if stop is MemoryError else KeyboardInterrupt):
        write(tmp_path, results())
    rows, people, table = read(tmp_path)
    done = len(list(tmp_path.glob("*.drawn.jpg")))
    assert done == (1 if stop is MemoryError else 2)
    assert (len(rows), len(people), len(table)) == (5 * done, 2 * done, 2 * done + 1)


def test_a_run_that_fails_at_once_leaves_the_earlier_one(tmp_path):
    write(tmp_path, [site()], "a")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ZeroDivisionError):
        write(tmp_path, (1 / 0 for _ in "a"))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_drawing_that_cannot_be_saved_is_listed_and_loses_no_rows(tmp_path):
    (tmp_path / "mine.drawn.jpg").write_text("mine")
    wide, thin = (site(image=np.zeros((height, 70_000, 3), np.uint8)) for height in (100, 10))
    writer = write(tmp_path, [wide, thin, site(), site()], ["wide", "thin", "mine", "x" * 250])
    assert len(read(tmp_path)[0]) == 20
    assert [failure[:4] for failure in writer.failures] == ["thin", "mine", "xxxx"]
    assert Image.open(tmp_path / "wide.drawn.jpg").size == (35_000, 50)
    assert (tmp_path / "mine.drawn.jpg").read_text() == "mine"


def test_sources_are_named_below_their_shared_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "p/a/x.png", "p/b/x.png", "p/x.png.drawn.jpg":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list(find_sources("~/p").images) == ["a/x.png", "b/x.png"]
    with pytest.raises(UserError, match="is a URL"):
        find_sources("s3://bucket/photos")
