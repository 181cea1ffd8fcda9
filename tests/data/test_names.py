import pytest

from ctx_tf.data.class_pairs import absence_pairs, mirrored_labels
from ctx_tf.data.names import FileIndex, find_class, match_classes


def test_the_closest_spelling_of_a_class_wins():
    names = ["Hard Hat", "hard_hat", "caf\xe9", "1-2", "12", "C", "C++"]
    wanted = ["hard_hat", "HARD HAT", "HardHat", "Cafe\u0301 ", "1_2", "c++", "hat"]
    assert [find_class(name, names) for name in wanted] == [[1], [0], [0, 1], [2], [3], [6], []]
    assert match_classes(["crane", "cat", "crane"], ["Crane", "dog", "Crane"]) == [0, None, 2]


@pytest.mark.parametrize(
    ("names", "paths", "places"),
    [
        (["b/x.png", "a/x.png"], ["set/a/x.png", "set/b/x.png"], [[1], [0]]),
        (["C:\\set\\b\\X.PNG", "/set/a/x.png"], ["a/x.png", "b/x.png"], [[1], [0]]),
        (["x.png", "a/x.png"], ["set/a/x.png", "set/x.png"], [[1], [0]]),
        (["x.png"], ["a/x.png", "b/x.png"], [[0, 1]]),
        (["x.png"], ["a/x.png", "x.png"], [[1]]),
        (["c/x.png", "a/x.png"], ["a/x.png", "b/x.png"], [[], [0]]),
        (["a/x.png"], ["a/y.png", "b/x.png"], [[]]),
        (["old/x.png"], ["new/x.png"], [[0]]),
        (
            ["x", "y.txt", "z.jpg", "v1.2"],
            ["x.png", "y.png", "z.png", "v1.2.png"],
            [[0], [1], [], [3]],
        ),
        (["X.png", "my%20x.png"], ["x.png", "X.png", "my x.png"], [[1], [2]]),
        (["x.png"], [], [[]]),
    ],
)
def test_files_match_by_their_ends(names, paths, places):
    assert FileIndex(paths).match(names) == places


def test_another_suffix_or_folder_is_the_callers_choice():
    assert FileIndex(["x.png"]).match(["x.jpg"], any_suffix=True) == [[0]]
    assert FileIndex(["x.png", "x.jpg"]).match(["x.jpg"], any_suffix=True) == [[1]]
    assert FileIndex(["new/x.png"]).match(["old/x.png"], moved=False) == [[]]


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["left_glove", "person", "right_glove"], [2, 1, 0]),
        (["Left Hand", "right-hand", "leftShoe", "rightShoe"], [1, 0, 3, 2]),
        (["turn-left", "turn-right", "glove_l", "glove_R", "LKnee", "RKnee"], [1, 0, 3, 2, 5, 4]),
        (["leftwing", "rightwing"], [1, 0]),
        (["upright", "leftover", "bright light"], [0, 1, 2]),
        (["size_s", "size_l", "A", "L", "R"], [0, 1, 2, 3, 4]),
        (["left_glove", "right_shoe"], None),
        (["turnleft", "stop"], None),
        ([], []),
    ],
)
def test_mirrored_labels(names, labels):
    assert mirrored_labels(names) == labels


@pytest.mark.parametrize(
    ("item", "absence"),
    [
        ("helmet", "no-helmet"),
        ("Hardhat", "NO-Hardhat"),
        ("hard hat", "no_helmet"),
        ("Safety Vest", "no_vest"),
        ("mask", "NoMask"),
        ("mask", "nomask"),
        ("mask", "face_no_mask"),
        ("with_mask", "without_mask"),
        ("WithMask", "withoutmask"),
        ("helmet_on", "helmet_off"),
        ("helmet", "not wearing a helmet"),
        ("helmet", "w/o helmet"),
        ("gloves", "no_glove"),
        ("harness", "missing harnesses"),
    ],
)
def test_an_item_is_paired_with_its_absence(item, absence):
    assert absence_pairs(["nose", absence, "notebook", "book", "none", item]) == {item: absence}


def test_an_absence_that_fits_two_items_is_not_paired():
    assert absence_pairs(["red helmet", "blue helmet", "no helmet"]) == {}
