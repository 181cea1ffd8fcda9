"""What a class's name says of whether it is a person, or a thing that people wear or hold."""

from collections.abc import Sequence

from ctx_tf.data.attachments import PAPER_ADD_ONS
from ctx_tf.data.class_pairs import names_item

OTHER_HELD = (
    "frisbee", "kite", "bottle", "cup", "fork", "knife", "spoon", "banana", "apple", "sandwich",
    "hot dog", "donut", "laptop", "remote", "book", "scissors", "teddy bear", "hair drier",
    "toothbrush",
)  # fmt: skip
"""COCO's holdable things besides the paper's fifteen."""
_COMMON = (
    "helmet", "hat", "cap", "hairnet", "mask", "facemask", "respirator", "face shield", "goggles",
    "glasses", "sunglasses", "earmuffs", "headphones", "vest", "harness", "jacket", "lifejacket",
    "coat", "apron", "gown", "coverall", "uniform", "shirt", "glove", "boot", "shoe", "badge",
    "lanyard", "bag", "phone", "cigarette", "ball", "bat", "racket",
)  # fmt: skip
_PEOPLE = "person", "people", "human", "worker", "pedestrian", "player", "man", "woman", "child"


def usual_items(names: Sequence[str]) -> list[str]:
    """Those of `names` that are commonly worn or held, as `Safety Vest` is."""
    items = *PAPER_ADD_ONS, *OTHER_HELD, *_COMMON
    return [name for name in names if any(names_item(name, item) for item in items)]


def people_classes(names: Sequence[str]) -> list[str]:
    """Those of `names` that stand for people, the most general first."""
    return [name for kind in _PEOPLE for name in names if names_item(name, kind)]
