"""Which classes are worn or held, and by which person each such object is, as a label."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.class_pairs import absence_pairs
from ctx_tf.data.dataset import Category, Example
from ctx_tf.data.names import class_key, find_class, match_classes
from ctx_tf.data.nearest import box_distances, nearest_people, nearest_within_reach, sizes
from ctx_tf.errors import UserError
from ctx_tf.structures.detections import NO_OWNER

logger = logging.getLogger(__name__)

MAX_DISTANCE = 0.15
PLAYED_AT_A_DISTANCE = {"sports ball": 1.0}
PAPER_ADD_ONS = (
    "backpack", "umbrella", "handbag", "tie", "suitcase", "skis", "snowboard", "sports ball",
    "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "wine glass",
    "cell phone",
)  # fmt: skip
_SURVEYED_IMAGES = 5000


@dataclass(frozen=True)
class Roles:
    """Which class owns and which are owned, by the dataset's exact names."""

    person: str
    add_ons: tuple[str, ...]
    required_items: tuple[str, ...] = ()
    """The add-ons that every person should have."""
    max_distance: float | None = MAX_DISTANCE
    """The widest gap between an object and its owner, in units of the square root of the area of
    the owner's box. None is the paper's rule: any object has an owner if the image has a person."""
    class_distances: Mapping[str, float] = field(default_factory=dict)
    """The add-ons that have a limit of their own, in place of `max_distance`."""
    absence_classes: Mapping[str, str] = field(default_factory=dict)
    """By item, the add-on that marks a person without it, as `no-helmet` does."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Roles:
        """The inverse of `dataclasses.asdict`, for any release's fields."""
        return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})  # type: ignore[arg-type]

    def limit(self, add_on: str) -> float:
        default = math.inf if self.max_distance is None else self.max_distance
        return self.class_distances.get(add_on, default)


def choose_roles(
    categories: Sequence[Category],
    examples: Sequence[Example],
    person: str = "person",
    add_ons: Sequence[str] | None = None,
    required_items: Sequence[str] = (),
    max_distance: float | None = MAX_DISTANCE,
    class_distances: Mapping[str, float] | None = None,
    absence_classes: Mapping[str, str] | None = None,
) -> Roles:
    """Finds the named classes however they are spelled, and picks add-ons where none are given.

    Args:
        class_distances: None widens the limit for the add-ons in PLAYED_AT_A_DISTANCE.
        absence_classes: Like {"helmet": "head"}. None pairs the add-ons with theirs by name.
    """
    names = [category.name for category in categories]
    person = _exact_name(person, names, "person class")
    required = _exact_names(required_items, names, "required item")
    if add_ons is None:
        chosen = likely_add_ons(categories, examples, person)
    else:
        chosen = _exact_names(add_ons, names, "add-on")
    absent = _absence_classes(absence_classes, names, person, chosen + required)
    chosen = tuple(dict.fromkeys([*chosen, *required, *absent, *absent.values()]))
    if person in chosen:
        raise UserError(f'"{person}" cannot be both the person class and an add-on.')
    if not chosen:
        raise UserError(
            f'Found no class that is usually worn or held by a "{person}". '
            f"Name the add-ons yourself, from: {', '.join(names)}."
        )
    if max_distance is not None and not max_distance >= 0:
        raise UserError(f"max_distance must be None or at least 0, not {max_distance}.")
    roles = Roles(person, chosen, required, max_distance)
    limits = _own_limits(roles, class_distances, names)
    logger.info('Add-ons of "%s": %s.', person, ", ".join(chosen))
    if absent:
        pairs = (f'"{absence}" for "{item}"' for item, absence in absent.items())
        logger.info("Classes that mark a missing item: %s.", ", ".join(pairs))
    return replace(roles, class_distances=limits, absence_classes=absent)


def with_required_items(
    roles: Roles | None, categories: Sequence[Category], items: Sequence[str] | None
) -> Roles | None:
    """A model's roles with `items` in place of its required items, or as they are for None."""
    if items is None:
        return roles
    if roles is None:
        raise UserError("--required_items needs a model from gin/person.gin or gin/full.gin.")
    required = _exact_names(items, [category.name for category in categories], "required item")
    if unlinked := [name for name in required if name not in roles.add_ons]:
        raise UserError(
            f"The model does not link {', '.join(unlinked)} to people. Its add-ons are:"
            f" {', '.join(roles.add_ons)}."
        )
    return replace(roles, required_items=required)


def known_roles(roles: Roles, categories: Sequence[Category]) -> Roles | None:
    """The roles under the names of `categories`, or None if too few of them are there."""
    names = [category.name for category in categories]
    wanted = list(dict.fromkeys([roles.person, *roles.add_ons, *roles.required_items]))
    places = zip(wanted, match_classes(wanted, names), strict=True)
    known = {name: names[k] for name, k in places if k is not None}
    if roles.person not in known or len(known) < 2:
        logger.warning('The data lacks "%s" or its add-ons, so links are not scored.', roles.person)
        return None
    return Roles(
        known[roles.person],
        tuple(dict.fromkeys(known[name] for name in wanted[1:] if name in known)),
        tuple(known[name] for name in roles.required_items if name in known),
        roles.max_distance,
        {known[name]: limit for name, limit in roles.class_distances.items() if name in known},
        {known[i]: known[a] for i, a in roles.absence_classes.items() if {i, a} <= known.keys()},
    )


def attach(example: Example, categories: Sequence[Category], roles: Roles) -> Example:
    """The example with an owner, or NO_OWNER, for each add-on.

    Links that the annotations state are kept. Otherwise the owner is the nearest person by eq. 1
    among those within its class's limit. Crowd regions neither own nor are owned.
    """
    people = objects_named(example, categories, [roles.person])
    items = objects_named(example, categories, roles.add_ons)
    owners = np.full(len(example.labels), NO_OWNER, np.int32)
    if example.owners is not None:
        stated = items[np.isin(example.owners[items], people)]
        owners[stated] = example.owners[stated]
    elif len(people) and len(items):
        limits = [roles.limit(categories[label].name) for label in example.labels[items]]
        nearest = nearest_people(example, items, people, limits)
        owners[items] = np.where(nearest == NO_OWNER, NO_OWNER, people[nearest])
    return replace(example, owners=owners)


def objects_named(
    example: Example, categories: Sequence[Category], names: Sequence[str]
) -> NDArray[np.intp]:
    """Indices of the example's objects of these classes, crowd regions apart."""
    wanted = np.array([category.name in names for category in categories], bool)
    return np.flatnonzero(wanted[example.labels] & ~example.crowd)


def _absence_classes(
    asked: Mapping[str, str] | None, names: list[str], person: str, add_ons: Sequence[str]
) -> dict[str, str]:
    if asked is None:
        pairs = absence_pairs([name for name in names if name != person]).items()
        return {item: absence for item, absence in pairs if {item, absence} & {*add_ons}}
    if not isinstance(asked, Mapping):
        raise UserError(f"absence_classes must be like {{'helmet': 'head'}}, not {asked!r}.")
    absent = {
        _exact_name(item, names, "item"): _exact_name(absence, names, "absence class")
        for item, absence in asked.items()
    }
    if both := sorted(absent.keys() & absent.values()):
        raise UserError(f'absence_classes has "{both[0]}" as both an item and an absence.')
    return absent


def paper_add_ons(names: Sequence[str]) -> list[str]:
    """Those of `names` that are among the paper's fifteen."""
    return [name for name in names if find_class(name, PAPER_ADD_ONS)]


def _own_limits(
    roles: Roles, asked: Mapping[str, float] | None, names: list[str]
) -> dict[str, float]:
    if asked is None:
        usual = {
            roles.add_ons[k]: limit
            for name, limit in PLAYED_AT_A_DISTANCE.items()
            for k in find_class(name, roles.add_ons)
        }
        return {name: limit for name, limit in usual.items() if limit > roles.limit(name)}
    if not isinstance(asked, Mapping):
        raise UserError(f"class_distances must be like {PLAYED_AT_A_DISTANCE}, not {asked!r}.")
    limits = {_exact_name(name, names, "add-on"): limit for name, limit in asked.items()}
    for name, limit in limits.items():
        if name not in roles.add_ons:
            raise UserError(
                f'class_distances names "{name}", but the add-ons are: {", ".join(roles.add_ons)}.'
            )
        if not (isinstance(limit, int | float) and 0 <= limit < math.inf):
            raise UserError(f'The distance for "{name}" must be a number from 0 up, not {limit!r}.')
    return limits


def likely_add_ons(
    categories: Sequence[Category], examples: Sequence[Example], person: str
) -> tuple[str, ...]:
    """The classes with stated links; else the paper's, on COCO; else those mostly on a person."""
    names = [category.name for category in categories]
    stated = {
        names[label]
        for e in examples
        if e.owners is not None
        for label in e.labels[np.isin(e.owners, objects_named(e, categories, [person]))]
    }
    papers = set(paper_add_ons(names) if class_key(person) == "person" else ())
    if stated:
        chosen = stated
    elif len(papers) > len(PAPER_ADD_ONS) / 2:
        chosen = papers
    else:
        chosen = papers | _mostly_on_people(categories, examples, person)
    return tuple(name for name in names if name in chosen and name != person)


def _mostly_on_people(
    categories: Sequence[Category], examples: Sequence[Example], person: str
) -> set[str]:
    """Classes of which most objects touch a person who is larger than they are."""
    on_people, totals = np.zeros((2, len(categories)))
    for example in examples[:: len(examples) // _SURVEYED_IMAGES + 1]:
        boxes, labels = example.boxes[~example.crowd], example.labels[~example.crowd]
        people = example.boxes[objects_named(example, categories, [person])]
        np.add.at(totals, labels, 1)
        if len(people):
            owners = nearest_within_reach(box_distances(boxes, people), boxes, people, MAX_DISTANCE)
            smaller = sizes(boxes) < sizes(people)[owners]
            np.add.at(on_people, labels, (owners != NO_OWNER) & smaller)
    return {categories[k].name for k in np.flatnonzero(on_people > totals / 2).tolist()}


def _exact_names(wanted: Sequence[str], names: list[str], role: str) -> tuple[str, ...]:
    listed = [wanted] if isinstance(wanted, str) else wanted
    return tuple(dict.fromkeys(_exact_name(name, names, role) for name in listed))


def _exact_name(wanted: str, names: list[str], role: str) -> str:
    alike = list(dict.fromkeys(names[k] for k in find_class(wanted, names)))
    if len(alike) != 1:
        raise UserError(
            f'The {role} "{wanted}" is not one of the data\'s classes. '
            f"Set it to one of: {', '.join(alike or names)}."
        )
    return alike[0]
