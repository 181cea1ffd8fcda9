import json
from dataclasses import replace

import pytest
from scoring_cases import CATEGORIES, PERSON, example

from ctx_tf.data.coco_writer import to_coco
from ctx_tf.data.dataset import Dataset
from ctx_tf.data.digests import labels_digest
from ctx_tf.data.scored_images import scored_examples, training_record
from ctx_tf.data.splits import hold_out, with_validation
from ctx_tf.data.synthetic.scenes import EncodedImage
from ctx_tf.errors import UserError


def photos(numbers, name="{}.png", side=9):
    return tuple(
        replace(
            example([(PERSON, (0, 0, side, 9 + n))], id_, source=EncodedImage(b"%d" % n)),
            file_name=name.format(n),
        )
        for id_, n in enumerate(numbers, 1)
    )


def unsplit(examples, name="site"):
    return Dataset(name, CATEGORIES, {"train": examples})


def contents(examples):
    return [int(e.source.read_bytes()) for e in examples]


def held(examples):
    return set(contents(hold_out(examples, 0.2, 0)[1]))


def test_a_side_depends_on_the_image_alone():
    before = held(photos(range(200)))
    assert 25 < len(before) < 55
    changed = photos(range(299, -1, -1), "new/photo {}.jpg", side=20)
    assert held(changed) & set(range(200)) == before


def test_twins_stay_together_under_any_names():
    copies = photos(range(40)) + photos(range(40), "copy{}_jpg.rf.abc.jpg")
    kept, held = (set(contents(side)) for side in hold_out(copies, 0.2, 0))
    assert held and kept.isdisjoint(held)
    splits = {"train": photos(range(5)), "val": photos([3, 7], "other{}.png")}
    assert contents(with_validation(Dataset("d", (), splits)).splits["train"]) == [0, 1, 2, 4]


def test_a_model_and_results_get_the_same_unseen_images_after_edits():
    run = training_record(with_validation(unsplit(photos(range(50)))).splits["train"])
    edited = unsplit(photos(range(59, -1, -1), "renamed{}.png", side=20))
    scored = scored_examples(edited, run=json.loads(json.dumps(run)))
    assert scored == scored_examples(edited)
    assert set(contents(scored)) == held(photos(range(60)))
    whole = scored_examples(edited, "all", run=run)
    assert set(contents(whole)) == held(photos(range(50))) | set(range(50, 60))


def test_other_data_is_scored_whole_but_for_what_leaked(caplog):
    run = training_record(photos(range(40, 50)), inherited=training_record(photos(range(40))))
    assert contents(scored_examples(unsplit(photos(range(49, 60))), run=run)) == [*range(50, 60)]
    assert "Left out 1 of 11" in caplog.text
    with pytest.raises(UserError, match="trained on all 9"):
        scored_examples(unsplit(photos(range(9))), "train", run=run)
    assert len(scored_examples(unsplit(photos(range(30)), "instances_val2017"))) == 30


def test_a_validation_folder_is_scored_whole(tmp_path):
    for folder, is_whole in ("valid/images", True), ("test/site", False):
        (tmp_path / folder).mkdir(parents=True)
        examples = [replace(e, source=tmp_path / folder / e.file_name) for e in photos(range(9))]
        for e in examples:
            e.source.write_text(e.file_name)
        assert (len(scored_examples(unsplit(tuple(examples)))) == 9) == is_whole


@pytest.mark.parametrize("name", ["{:012}.jpg", "val2014/COCO_val2014_{:012}.jpg"])
def test_coco_images_are_known_by_name(name):
    trained = [replace(e, source=EncodedImage(b"")) for e in photos(range(6), "{:012}.jpg")]
    run, data = training_record(trained, by_coco_name=True), photos(range(9), name)
    assert contents(scored_examples(unsplit(data, "instances_val2017"), run=run)) == [6, 7, 8]


def test_a_model_without_a_record_keeps_its_hold_out(tmp_path):
    examples = photos(range(20))
    run = {"train_split": labels_digest(examples)}
    before = scored_examples(unsplit(examples), run=run)
    assert contents(before) == [6, 7, 15, 18]  # As version 0.3.0 chose them.
    (tmp_path / "dataset.json").write_text(json.dumps(to_coco(CATEGORIES, before)))
    grown = unsplit(photos(range(-1, 25)))
    for own in run, None:
        assert contents(scored_examples(grown, run=own, folder=tmp_path)) == contents(before)
    assert len(scored_examples(unsplit(photos(range(20), side=5)), run=run, folder=tmp_path)) == 20
