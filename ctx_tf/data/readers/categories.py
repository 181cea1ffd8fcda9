"""Joins the splits' category lists into one, by name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ctx_tf.data.dataset import Category
from ctx_tf.data.names import class_key, find_class
from ctx_tf.data.readers.draft import Notes, Part, listing
from ctx_tf.errors import UserError

_PLACEHOLDERS = {"background", "ignore", "n/a"}

_Key = tuple[str, int]
"""A name, and how many categories in the same list had it before."""


def merge_categories(
    parts: Mapping[str, Part], notes: Notes
) -> tuple[tuple[Category, ...], dict[str, dict[str, int]]]:
    """The categories, and for each split the label of each of its category ids (as text).

    A name keeps the id of the first split that lists it.
    """
    merged: dict[_Key, Category] = {}
    keys: dict[str, dict[str, _Key]] = {}
    used: set[_Key] = set()
    for split, part in parts.items():
        keys[split] = {}
        for key, category in _keyed(part, list(merged), notes):
            keys[split][str(category.id)] = key
            if key not in merged:
                merged[key] = _with_free_id(category, list(merged.values()), notes)
                if len(keys) > 1:
                    notes.add(f"Categories that only {split} lists", category.name)
            elif str(merged[key].id) != str(category.id):
                notes.add(f"Categories with other ids in {split}, matched by name", category.name)
        ids = {str(shape.category) for draft in part.drafts for shape in draft.shapes}
        if unknown := sorted(ids - set(keys[split])):
            raise UserError(
                f"{part.origin} has annotations for unknown categories: {listing(unknown)}. "
                f"The categories it lists are: {listing(keys[split]) or 'none'}."
            )
        used.update(keys[split][id_] for id_ in ids)

    parents = _parents(list(merged.values()))
    labels: dict[_Key, int] = {}
    for key, category in merged.items():
        is_placeholder = class_key(category.name) in _PLACEHOLDERS
        if key not in used and (is_placeholder or category in parents):
            notes.add("Unused parent or background categories, left out", category.name)
        else:
            labels[key] = len(labels)
    categories = tuple(merged[key] for key in labels)
    for name, count in Counter(class_key(category.name) for category in categories).items():
        if count > 1:
            notes.add("Names shared by several categories, which are kept apart", name)
    return categories, {
        split: {id_: labels[key] for id_, key in own.items() if key in labels}
        for split, own in keys.items()
    }


def _parents(categories: Sequence[Category]) -> set[Category]:
    """Those that others name as their supercategory. COCO's `person`, its own, is not one."""
    names = {category.supercategory for category in categories}
    return {c for c in categories if c.name in names and c.supercategory != c.name}


def _keyed(part: Part, known: Sequence[_Key], notes: Notes) -> list[tuple[_Key, Category]]:
    """A part's categories under the keys that match them with earlier parts'."""
    categories = list({(str(c.id), c.name): c for c in part.categories}.values())
    if repeated := [id_ for id_, n in Counter(str(c.id) for c in categories).items() if n > 1]:
        raise UserError(f"{part.origin} gives several names to category ids: {listing(repeated)}.")
    if nameless := [category.id for category in categories if not category.name]:
        raise UserError(f"{part.origin} gives no name to category ids: {listing(nameless)}.")
    own = {category.name for category in categories}
    earlier = {name for name, _ in known}
    unclaimed = sorted(earlier - own)
    parents, seen, keys = _parents(categories), Counter[str](), {}
    # Roboflow may give a parent the name of its child, and the child must get the first key.
    for category in sorted(categories, key=parents.__contains__):
        name = category.name
        if name not in earlier and (places := find_class(name, unclaimed)):
            notes.add("Category names matched in another spelling", name)
            name = unclaimed[places[0]]
        keys[category] = (name, seen[name])
        seen[name] += 1
    return [(keys[category], category) for category in categories]


def _with_free_id(category: Category, others: Sequence[Category], notes: Notes) -> Category:
    taken = {str(other.id) for other in others}
    if str(category.id) not in taken:
        return category
    free = 1 + max((int(id_) for id_ in taken if id_.isdecimal()), default=0)
    notes.add("Categories given a new id, as theirs was taken", f"{category.name} is {free}")
    return replace(category, id=free)
