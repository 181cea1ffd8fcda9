"""What a YOLO label file's class numbers mean, where folders have class lists of their own."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from ctx_tf.data.dataset import Category
from ctx_tf.data.names import find_class
from ctx_tf.data.readers.draft import Notes, listing
from ctx_tf.data.readers.files import Source
from ctx_tf.data.readers.yolo_config import Config, is_config, is_names_file, is_yaml, read_names
from ctx_tf.errors import UserError
from ctx_tf.structures.detections import Id


class ClassLists:
    """The config's categories, to which the list nearest to each label file is matched by name."""

    def __init__(self, config: Config, source: Source, notes: Notes) -> None:
        self._config, self._notes = config, notes
        self._lists: defaultdict[Path, list[Path]] = defaultdict(list)
        for file in source.files:
            if file.parent != config.file.parent and (is_names_file(file) or is_config(file)):
                self._lists[file.parent].append(file)
        self._names = cache(read_names)
        self._stated = {int(category.id): category.name for category in config.categories}
        self.categories = list(config.categories)
        self.lookup = cache(self._lookup)

    def _lookup(self, labels: Path, images: Path) -> Callable[[str], Id]:
        """Turns the class fields of the label files in one folder into category ids."""
        home = self._config.file.parent
        folders = (labels, *labels.parents, images, *images.parents)
        own = next((self._lists[f] for f in folders if f in self._lists), [])
        file = min(own, key=is_yaml, default=self._config.file)
        names = self._names(file) if own else self._stated
        if own and names != self._stated and not self._overrules(file, names):
            file, names = self._config.file, self._stated
        if not own and not labels.is_relative_to(home):
            _refuse_rivals([file, *(f for fs in self._lists.values() for f in fs)], self._names)
        if names != self._stated:
            self._notes.add("Folders with their own class list, matched by name", file)
        return cache(partial(self._category, file, names))

    def _overrules(self, file: Path, names: dict[int, str]) -> bool:
        """Whether a folder's list holds. A YAML file may just have given its classes new names."""
        if not is_yaml(self._config.file):
            return True
        stated = list(self._stated.values())
        places = {id_: find_class(name, stated) for id_, name in names.items()}
        ids = list(self._stated)
        if all(ids[own[0]] == id_ for id_, own in places.items() if own):
            return False
        if not all(places.values()):
            raise UserError(
                f"{self._config.file} and {file} number the classes differently. Remove {file} if "
                "it is out of date, or else list all of its classes in the other."
            )
        return True

    def _category(self, file: Path, names: dict[int, str], field: str) -> Id:
        known = [category.name for category in self.categories]
        try:
            number = float(field)
        except ValueError:
            if not (places := find_class(field, known)):
                raise ValueError(f"class {field!r} is not among {listing(known)}") from None
            return self.categories[places[0]].id
        if number not in names:
            raise ValueError(
                f"class {field} is unknown, as {file.name} lists {len(names)} classes, "
                "counted from 0"
            )
        name = names[int(number)]
        if self._stated.get(int(number)) == name:
            return int(number)
        # A list's own `A` and `a` stay apart.
        places = [p for p in find_class(name, known) if known[p] not in {*names.values()} - {name}]
        if not places:
            self.categories.append(Category(1 + max(int(c.id) for c in self.categories), name))
        return self.categories[places[0] if places else -1].id


def _refuse_rivals(files: Sequence[Path], names: Callable[[Path], dict[int, str]]) -> None:
    if is_names_file(files[0]) and any(names(file) != names(files[0]) for file in files):
        raise UserError(f"Several files list classes: {listing(files)}. Pass one as --data.")
