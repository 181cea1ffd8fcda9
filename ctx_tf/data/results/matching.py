"""Which image and which class of a dataset each row of a detector's results is about."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from ctx_tf.data.dataset import Category, Example
from ctx_tf.data.names import FileIndex, find_class, folded, shared_tail, stem_of
from ctx_tf.data.readers.draft import listing
from ctx_tf.data.results.conventions import Places, agreement, hits, number_classes, writer_of
from ctx_tf.data.results.files import ImageKey, ResultRows, id_key
from ctx_tf.errors import UserError

logger = logging.getLogger(__name__)

Meant = dict[ImageKey, list[Example]]


def images_meant(
    results: ResultRows, examples: Sequence[Example], preferred: Collection[Example] = ()
) -> Meant:
    """For each key the examples that fit it best. Of several, those in `preferred` win.

    A file name outranks an id, which another tool may have counted in its own way. An id may also
    be a file's stem, as YOLO writes it. Rows with neither are for the only image.
    """
    preferred = set(preferred)

    def narrowed(key: ImageKey, own: list[Example]) -> list[Example]:
        own = [e for e in own if e in preferred] or own
        own = [e for e in own if folded(e.file_name) == folded(key[1])] or own
        return [e for e in own if id_key(e.id) == key[0]] or own

    named = [key for key in results.by_image if key[1]]
    meant = _by_name(named, examples, map(_path, examples))
    if lost := [key for key in named if not meant[key]]:  # Their folders have other names here.
        taken = {e for own in meant.values() for e in own}
        free = [e for e in examples if e not in taken and (e in preferred or not preferred)]
        meant |= _by_name(lost, free, (e.file_name for e in free))
    by_id, by_stem = defaultdict(list), defaultdict(list)
    for example in examples:
        by_id[id_key(example.id)].append(example)
        by_stem[_stem(example.file_name)].append(example)
    by_id[""] = by_stem[""] = list(examples)
    nameless = [key for key in results.by_image if not key[1]]
    readings = [
        {key: narrowed(key, by_id[key[0]]) for key in nameless},
        {key: narrowed(key, by_stem[_stem(key[0])]) for key in nameless},
    ]
    # Numbers that are no ids count as stems only if all are: a few could be a coincidence.
    if not all(own for key, own in readings[1].items()) and all(k[0].isdecimal() for k in nameless):
        readings.pop()
    if len(readings) > 1 and readings[0] != readings[1]:
        readings.sort(key=lambda r: (-agreement(results, places_of(results, r)), [] in r.values()))
    return {key: narrowed(key, own) for key, own in meant.items()} | readings[0]


def places_of(results: ResultRows, meant: Meant) -> dict[Example, list[int]]:
    """Each image's rows in their own order, less those that could be for several."""
    places: dict[Example, list[int]] = defaultdict(list)
    for key, own in meant.items():
        if len(own) == 1:
            places[own[0]] += results.by_image[key]
    return {example: sorted(own) for example, own in places.items()}


def _by_name(keys: list[ImageKey], examples: Sequence[Example], paths: Iterable[object]) -> Meant:
    matches = FileIndex(paths).match([name for _, name in keys]) if keys else []
    return {key: [examples[p] for p in own] for key, own in zip(keys, matches, strict=True)}


def _path(example: Example) -> object:
    """Its whole path, unless the labels call the file something else."""
    name, source = folded(example.file_name), example.source
    is_same = isinstance(source, Path) and shared_tail(name, folded(source)) == len(name)
    return source if is_same else example.file_name


def _stem(name: str) -> str:
    stem = stem_of(name)
    return str(int(stem)) if stem.isdecimal() else stem


def labels_of(results: ResultRows, categories: Sequence[Category], places: Places) -> list[int]:
    """Each row's index in `categories`, or -1 where it names a class that they lack."""
    kinds = [(id_key(id_), name) for id_, name in results.kinds]
    bare = {id_ for id_, name in kinds if not name}
    covering = hits(results, places) if bare else ()
    votes = Counter((kinds[r][0], label) for r, label, _ in covering if not kinds[r][1])
    numbered = number_classes(bare, categories, results.path, writer_of(results), votes)
    labels = label_table(kinds, categories, numbered)
    return [labels[kind] for kind in kinds]


def label_table(
    kinds: Iterable[tuple[str, str]], categories: Sequence[Category], numbered: Mapping[str, int]
) -> dict[tuple[str, str], int]:
    """By (id, name), the class's index or -1. The id only parts classes that share the name."""
    names = [category.name for category in categories]

    def find(id_: str, name: str) -> int:
        alike = find_class(name, names) if name else [numbered[id_]]
        return max(alike, key=lambda k: id_key(categories[k].id) == id_, default=-1)

    return {kind: find(*kind) for kind in dict.fromkeys(kinds)}


def known_labels(results: ResultRows, categories: Sequence[Category], places: Places) -> list[int]:
    """`labels_of`, with a warning of the classes that are left out, or an error if all are."""
    labels = labels_of(results, categories, places)
    if unknown := [name for (_, name), k in zip(results.kinds, labels, strict=True) if k < 0]:
        problem = f"{results.path} has categories that the data lacks: {listing(unknown)}."
        if len(unknown) == len(labels):
            raise UserError(f"{problem} The data's are {listing(c.name for c in categories)}.")
        logger.warning("%s Their detections are left out.", problem)
    return labels
