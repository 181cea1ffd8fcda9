import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from PIL import Image
from scoring_cases import CATEGORIES, HELMET, PERSON, example, found, random_case

from ctx_tf.cli.main import main
from ctx_tf.data.attachments import Roles
from ctx_tf.data.coco_writer import to_coco
from ctx_tf.evaluation.outputs import evaluate, write_evaluation

BODY, HEAD = (0, 0, 100, 300), (30, 0, 55, 20)
HOSTILE = '<script>alert("{{ 7 * 7 }}")</script> é'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def values(self, tag, attribute):
        return [attributes.get(attribute) for name, attributes in self.tags if name == tag]


@pytest.fixture
def write(tmp_path):
    def write(name, examples, detections, categories=CATEGORIES, roles=None):
        metrics = evaluate(categories, examples, detections, roles=roles)
        write_evaluation(tmp_path / name / "eval", categories, examples, detections, metrics)
        return str(tmp_path / name / "eval")

    return write


@pytest.fixture
def compare(tmp_path):
    def compare(*arguments):
        assert main(["compare", "--output_dir", str(tmp_path / "out"), "--runs", *arguments]) == 0
        report = json.loads((tmp_path / "out/report.json").read_text())
        return report, Page(tmp_path / "out/report.html")

    return compare


@pytest.fixture
def helmet_runs(tmp_path, write):
    """Two runs, of which only the second finds the helmets."""

    def helmet_runs(images, categories=CATEGORIES):
        (tmp_path / "photos").mkdir()
        examples = [
            example([(PERSON, BODY), (HELMET, HEAD)], i, source=tmp_path / f"photos/{i}.png")
            for i in range(images)
        ]
        for e in examples:
            Image.new("RGB", (e.width, e.height)).save(e.source)
        rows = [(PERSON, BODY, 0.9), (HELMET, HEAD, 0.8)]
        return examples, [
            write(name, examples, [found(rows[:n], None, categories)] * images, categories)
            for n, name in enumerate(["control", "context"], 1)
        ]

    return helmet_runs


def test_a_run_does_not_differ_from_itself(write, compare):
    case, roles = random_case(0, images=30), Roles("Person", ("helmet",))
    run = write("a", *case, roles=roles)
    report, page = compare(run, run)
    assert "no difference" in report["verdicts"][0]
    for row in report["groups"] + report["supercategories"] + report["classes"]:
        for cell in row["AP50"][1], row["AP"][1]:
            assert cell["interval"] == ([0, 0] if row["objects"] else None)
    assert not {"up", "down"} & set(page.values("td", "class"))
    assert report["changes"][0]["found"]["count"] == report["changes"][0]["missed"]["count"] == 0
    metrics = evaluate(CATEGORIES, *case, roles=roles)
    expected = [metrics["AP50"], metrics["AP50s"], metrics["add_ons"]["AP50"]]
    expected += [metrics["attached_add_ons"]["AP50"], metrics["add_ons"]["AP50s"]]
    assert [row["AP50"][0]["value"] for row in report["groups"]] == pytest.approx(expected)


def test_a_known_gain_is_found_and_shown(helmet_runs, compare):
    _, runs = helmet_runs(15)
    report, page = compare(*runs, runs[0])
    assert report["verdicts"][0].startswith(
        "context is 50.0 points of AP50 above control (1), which is more than"
    )
    gains = {row["name"]: row["AP50"][1]["gain"] for row in report["groups"] + report["classes"]}
    assert (gains["Person"], gains["helmet"], gains["Attached add-ons"], gains["dog"]) == (
        0,
        1,
        1,
        None,
    )
    change = report["changes"][0]
    assert (change["found"]["count"], change["missed"]["count"]) == (15, 0)
    assert change["found"]["objects"][0]["scores"] == [None, 0.8]
    assert "up" in page.values("td", "class")
    assert [url[:11] for url in page.values("img", "src")] == ["data:image/"] * 12


def test_few_images_prove_nothing(helmet_runs, compare):
    report, page = compare(",".join(helmet_runs(3)[1]))
    assert "too few" in report["verdicts"][0]
    assert "up" not in page.values("td", "class")


def test_names_stay_text(helmet_runs, compare):
    categories = [replace(c, name=f"{c.id}{HOSTILE}", supercategory=HOSTILE) for c in CATEGORIES]
    report, page = compare(*helmet_runs(2, categories)[1])
    assert report["roles"] is None
    assert not page.values("script", "src")
    assert page.values("img", "alt") == [f"7{HOSTILE}"] * 2
    assert f"7{HOSTILE}" in page.text


def test_moved_images_are_found_through_data(tmp_path, helmet_runs, compare, capsys):
    examples, runs = helmet_runs(2)
    moved = shutil.move(tmp_path / "photos", tmp_path / "moved")
    assert not compare(*runs)[1].values("img", "src")
    assert "Pass --data" in capsys.readouterr().err
    (moved / "labels.json").write_text(json.dumps(to_coco(CATEGORIES, examples)))
    assert len(compare(*runs, f"--data={moved}")[1].values("img", "src")) == 2


def test_nothing_labelled_and_nothing_found(write, compare):
    run = write("a", [example([])], [found([])])
    assert "no labelled objects" in compare(run, run)[0]["verdicts"][0]


def test_mistakes_are_named(tmp_path, write, capsys):
    first, other = write("a", *random_case(0)), write("b", *random_case(1))
    for runs, message in [
        ([first], "two or more"),
        ([first, other], "different images or labels"),
        ([first, str(tmp_path)], "has no metrics.json"),
    ]:
        assert main(["compare", f"--output_dir={tmp_path / 'out'}", "--runs", *runs]) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
