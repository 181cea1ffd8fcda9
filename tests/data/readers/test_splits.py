from pathlib import Path

import numpy as np
import pytest

from ctx_tf.data.dataset import Dataset, Example
from ctx_tf.data.splits import hold_out, select_split, with_validation
from ctx_tf.errors import UserError


def examples(names, folder="here"):
    nothing = np.zeros((0, 4)), np.zeros(0, np.int32), np.zeros(0, bool), np.zeros(0), (), ()
    return tuple(
        Example(i, f"{folder}/{name}", Path(folder, str(name)), 8, 8, *nothing)
        for i, name in enumerate(names)
    )


def ids(chosen):
    return [example.id for example in chosen]


def sizes(dataset):
    return {split: len(own) for split, own in dataset.splits.items()}


@pytest.mark.parametrize(
    ("count", "share", "held"), [(50, 0, 0), (2, 0.01, 1), (2, 1, 1), (1, 0.5, 0), (0, 0.5, 0)]
)
def test_hold_out_is_an_ordered_partition(count, share, held):
    first, second = map(ids, hold_out(examples(range(count)), share, 0))
    assert len(second) == held
    assert second == sorted(second)
    assert first == [i for i in range(count) if i not in second]


def test_hold_out_rests_on_the_seed_and_not_on_folders():
    here, there = examples(range(50)), examples(range(50), "/somewhere/else")
    assert ids(hold_out(here, 0.2, 0)[1]) == ids(hold_out(there, 0.2, 0)[1])
    assert ids(hold_out(here, 0.2, 0)[1]) != ids(hold_out(here, 0.2, 1)[1])


def test_augmented_copies_stay_together():
    copies = examples([f"photo{i // 3}_jpg.rf.{i:032x}.jpg" for i in range(60)])
    kept, held = ({i // 3 for i in ids(side)} for side in hold_out(copies, 0.2, 0))
    assert held
    assert kept.isdisjoint(held)


@pytest.mark.parametrize("names", [["train"], ["test"], ["train", "val"]])
def test_validation_is_held_out_where_there_is_none_of_its_own(names):
    dataset = with_validation(Dataset("d", (), dict.fromkeys(names, examples(range(10)))))
    held = len(hold_out(examples(range(10)), 0.2, 0)[1])
    assert sizes(dataset) == {"train": 10 - held, "val": held}
    assert f"held out {held} of 10" in dataset.notes[-1]
    assert with_validation(dataset) is dataset


def test_validation_images_are_taken_out_of_train():
    everything = examples(range(10))
    dataset = with_validation(Dataset("d", (), {"train": everything, "val": everything[:3]}))
    assert dataset.splits == {"train": everything[3:], "val": everything[:3]}


def test_one_image_is_too_few():
    with pytest.raises(UserError, match="has one image"):
        with_validation(Dataset("d", (), {"train": examples("a")}))


def test_select_split():
    train, val = examples("ab"), examples("c")
    both = Dataset("d", (), {"train": train, "val": val})
    assert select_split(both, None) == select_split(both, "valid") == val
    assert select_split(both, "train") == select_split(Dataset("d", (), {"train": train}), None)
    with pytest.raises(UserError, match=r"no split 'test'.*train, val"):
        select_split(both, "test")
