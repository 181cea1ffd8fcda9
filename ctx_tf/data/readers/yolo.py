"""YOLO: a text file for each image, with a normalised box or polygon on each line."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ctx_tf.data.images import image_size, is_image, walk
from ctx_tf.data.names import class_key, folded, stem_of
from ctx_tf.data.readers.draft import Draft, Notes, Part, drop_repeats, listing
from ctx_tf.data.readers.files import ImageIndex, Source, dataset_files, names_within, split_in
from ctx_tf.data.readers.lists import is_split_list, lists_by_split, read_list
from ctx_tf.data.readers.yolo_classes import ClassLists
from ctx_tf.data.readers.yolo_config import (
    Config,
    is_config,
    is_names_file,
    is_yaml,
    read_config,
    read_names,
)
from ctx_tf.data.readers.yolo_rows import add_shapes, holds_labels, read_rows
from ctx_tf.data.splits import SPLIT_OF_WORD
from ctx_tf.errors import UserError


def find(source: Source) -> list[Path]:
    """The files that describe a YOLO dataset in a source: the topmost YAML, or else names files."""
    yamls = list(filter(is_yaml, source.files))
    names = list(filter(is_names_file, source.files))
    if not source.is_folder:
        return yamls or names or source.with_suffix(".data")
    names = names if names and has_labels(source) else []
    usual = [file for file in yamls if file.stem.lower() in ("data", "dataset")]
    if configs := _topmost(usual or list(filter(is_config, yamls))):
        return configs + [file for file in names if _reorders(file, configs[0])]
    # Roboflow and labelImg put a list in each split's folder. The others are matched to train's.
    names = sorted(_topmost(names), key=lambda file: source.split_of(file.parent) != "train")
    beside = (file for file in names[::-1] if file.parent == names[0].parent)
    return list({tuple(read_names(file).items()): file for file in beside}.values())


def has_labels(source: Source) -> bool:
    return any(map(holds_labels, source.with_suffix(".txt")))


def read(source: Source, files: Sequence[Path], notes: Notes) -> dict[str, Part]:
    if len(files) > 1:
        raise UserError(f"Several files list classes: {listing(files)}. Pass one as --data.")
    config = read_config(files[0])
    if not source.is_folder:
        source = replace(source, files=dataset_files(source.root), is_folder=True)
    texts = [file for file in source.with_suffix(".txt") if not is_names_file(file)]
    index = source.find_images((file.name for file in texts), config.file)
    stems = {file: index.stem_for(file) for file in texts}
    splits = _stated_splits(config, index, stems, source.images is not None, notes)
    splits = splits or _splits_by_folder(source, index, stems, notes)
    images = sorted({path for paths in splits.values() for path in paths})
    if not images:
        raise UserError(f"Found no images for {config.file}. Pass their folder as --images.")
    labels = _pair(images, stems, source, index, notes)
    classes, drafts = ClassLists(config, source, notes), {}
    for split, paths in splits.items():
        if split != "test" and not any(path in labels for path in paths):
            raise UserError(
                f"Found no label files for the {split} images of {config.file}, such as "
                f"{paths[0]}. They belong beside the images, or in `labels` beside `images`."
            )
        drafts[split] = _drafts(sorted(set(paths)))
    rows = []
    for draft in (draft for own in drafts.values() for draft in own):
        image = Path(str(draft.source))
        if file := labels.get(image):
            rows += read_rows(file, draft, classes.lookup(file.parent, image.parent))
        else:
            notes.add("Images with no label file", draft.file_name)
    add_shapes(rows, config.has_keypoints, notes)
    for draft in (draft for own in drafts.values() for draft in own):
        drop_repeats(draft, notes)
    return {s: Part(str(config.file), classes.categories, own) for s, own in drafts.items()}


def _topmost(files: Sequence[Path]) -> list[Path]:
    depth = min((len(file.parts) for file in files), default=0)
    return [file for file in files if len(file.parts) == depth]


def _reorders(file: Path, config: Path) -> bool:
    """Whether a names file beside a YAML file has the same classes in another order."""
    if file.parent != config.parent:
        return False
    own, stated = ([class_key(n) for _, n in sorted(read_names(f).items())] for f in (file, config))
    return own != stated and sorted(own) == sorted(stated)


def _stated_splits(
    config: Config, index: ImageIndex, stems: dict[Path, str], moved: bool, notes: Notes
) -> dict[str, list[Path]]:
    """The images of each split that the config, or a list such as train.txt, points to."""
    beside = (file for file in stems if file.parent == config.file.parent)
    lists = lists_by_split(f for f in beside if is_split_list(f) and not holds_labels(f))
    entries = config.entries or {split: [f.name for f in own] for split, own in lists.items()}
    splits: defaultdict[str, list[Path]] = defaultdict(list)
    lost, labelled = [], set(stems.values())
    for subset, own in entries.items():
        split = split_in(subset) or "train"
        for entry in own:
            place = config.resolve(entry)
            if place and place.is_file():
                paths = index.locate_all(list(read_list(place)), place, split_in(subset))
            else:
                paths = list(filter(is_image, walk(place))) if place and not moved else []
            if subset not in SPLIT_OF_WORD:
                if not any(stem_of(path.name) in labelled for path in paths):
                    notes.add("Subsets without labels, left out", subset)
                    continue
                notes.add(f"Subsets added to {split}", subset)
            elif not paths and len(own) == 1:
                paths = [path for path in index.paths if index.split_of(path) == split]
            if paths:
                splits[split] += paths
            else:
                lost.append((split, entry))
    for split, entry in lost if splits else ():
        if split == "train" or split in splits:
            raise UserError(f"Found no images for `{split}: {entry}` in {config.file.parent}.")
        notes.add(f"Splits in {config.file.name} that are not on disk, left out", split)
    return splits


def _splits_by_folder(
    source: Source, index: ImageIndex, stems: dict[Path, str], notes: Notes
) -> dict[str, list[Path]]:
    """Splits by the images' folders, or else by their label files'."""
    label_splits = {stem: source.split_of(file.parent) for file, stem in stems.items()}
    labelled = [path for path in index.paths if stem_of(path.name) in label_splits]
    splits = defaultdict(list)
    for path in labelled + source.backgrounds(index, labelled, notes):
        splits[index.split_of(path) or label_splits.get(stem_of(path.name)) or "train"].append(path)
    return splits


def _key(path: Path, stem: str) -> tuple[str, ...]:
    """What an image and its label file have in common in the usual layouts."""
    return (*(p for p in folded(path.parent) if p not in ("images", "labels", "labeltxt")), stem)


def _pair(
    images: Sequence[Path], stems: dict[Path, str], source: Source, index: ImageIndex, notes: Notes
) -> dict[Path, Path]:
    """The label file of each image that has one. Only outside the usual layouts is it searched."""
    folders = {path.parent for path in images}
    folders |= {Path("labels".join(str(folder).rsplit("images", 1))) for folder in folders}
    stems = {f: stem_of(f.name) for folder in folders for f in folder.glob("*.txt")} | stems
    by_key, by_stem = defaultdict(list), defaultdict(list)
    for file, stem in sorted(stems.items()):
        by_key[_key(file, stem)].append(file)
        by_stem[stem].append(file)
    keys = {path: _key(path, stem_of(path.name)) for path in images}
    usual = {path.parent for path, key in keys.items() if key in by_key}
    namesakes = Counter(key[-1] for key in keys.values())
    labels = {}
    for path, key in keys.items():
        found = by_key[key] if path.parent in usual else by_stem[key[-1]]
        if path.parent not in usual and max(namesakes[key[-1]], len(found)) > 1:
            found = [f for f in found if source.split_of(f.parent) == index.split_of(path)]
        if len(found) > 1:
            raise UserError(f"{path} has several label files: {listing(found)}. Keep one.")
        if found:
            labels[path] = found[0]
    unlisted = {stem_of(path.name) for path in index.paths if path not in keys}
    _account_for_unpaired(stems, set(labels.values()), unlisted, notes)
    return labels


def _account_for_unpaired(
    stems: dict[Path, str], paired: set[Path], unlisted: set[str], notes: Notes
) -> None:
    """Refuses label files that lie among those in use, and whose image is nowhere."""
    in_use, orphans = {file.parent for file in paired}, []
    for file in sorted(stems.keys() - paired):
        if stems[file] in unlisted:
            notes.add("Labelled images that no split lists, left out", file.stem)
        elif file.parent in in_use and holds_labels(file):
            orphans.append(file)
    if orphans:
        raise UserError(
            f"The images of {len(orphans)} label file(s) are missing: {listing(orphans)}. "
            "Restore the images, or remove these files."
        )


def _drafts(paths: Sequence[Path]) -> list[Draft]:
    drafts, problems = [], []
    for place, (path, name) in enumerate(zip(paths, names_within(paths), strict=True), 1):
        try:
            drafts.append(Draft(place, name, path, *image_size(path)))
        except UserError as error:
            problems.append(str(error).rstrip("."))
    if problems:
        raise UserError(f"{len(problems)} image(s) cannot be read: {listing(problems)}.")
    return drafts
