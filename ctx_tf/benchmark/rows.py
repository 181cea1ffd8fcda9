"""What is compared with what, and the targets."""

import enum
import fnmatch
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ctx_tf import processor
from ctx_tf.errors import UserError

_CPU_SIZE, GPU_SIZE = [480, 640], [800, 1344]
_PEER_SIZES = {"same": (_CPU_SIZE, "480x640"), "default": (None, "its default 800 px")}
_LSC = {"model": "lsc", "images": "photos"}


class Kind(enum.Enum):
    """How a row's figure follows from its sides, which measure costs."""

    SPEED_UP = enum.auto()
    OVERHEAD = enum.auto()
    RATE = enum.auto()
    COUNT = enum.auto()


@dataclass(frozen=True, eq=False)
class Side:
    """A worker's case. The options "model" and "images" name folders that `materials` makes."""

    case: str
    options: Mapping[str, Any]
    turns: int = 12
    is_peer: bool = False
    process: str | None = None
    """Sides that name the same process share it. With None it has its own, and a peak memory."""


@dataclass(frozen=True)
class Row:
    name: str
    """GROUP/SET/ROW. The sides of a set's rows are alive together, and take turns."""
    title: str
    ours: Side
    other: Side | None = None
    target: float | None = None
    kind: Kind = Kind.SPEED_UP
    as_rate: bool = False
    """Show the sides in images a second, and not in milliseconds."""

    @property
    def set_name(self) -> str:
        return "/".join(self.name.split("/")[:2])


def all_rows(gin_params: Sequence[str], folder_images: int, run: Mapping[str, Any]) -> list[Row]:
    """`run` holds the options of the whole training run."""
    return [
        *_jpeg_to_detections(),
        *_shipped(),
        *_commands(),
        *_exports(),
        _same_size("cpu/same-size", "inference", 1, 1.2, gin_params),
        *_layers(),
        *_contexts(),
        _same_size("gpu/batch-1", "inference", 1, 3, gin_params),
        _same_size("gpu/batch-8", "inference", 8, 3, gin_params),
        _same_size("gpu/step", "step", 8, 2.5, gin_params),
        _compilations("gpu/compilations", gpu=True),
        _same_size("training/step", "step", 1, None, gin_params),
        *_whole_run({**run, "gin_params": gin_params}),
        *_scaling(folder_images),
        _compilations("scaling/compilations", gpu=False),
    ]


def select(rows: Sequence[Row], patterns: Sequence[str]) -> list[Row]:
    """The rows that the patterns name, by their whole name or its first parts."""

    def named(row: Row, pattern: str) -> bool:
        return fnmatch.fnmatchcase(f"{row.name}/", f"{pattern}/*")

    for pattern in patterns:
        if not any(named(row, pattern) for row in rows):
            sets = ", ".join(dict.fromkeys(row.set_name for row in rows))
            raise UserError(f"--rows={pattern} names no row. Choose from: {sets}.")
    return [row for row in rows if any(named(row, pattern) for pattern in patterns)]


def _same_size(
    name: str, case: str, batch: int, target: float | None, gin_params: Sequence[str]
) -> Row:
    gpu, trains = name.startswith("gpu"), case == "step"
    size = GPU_SIZE if gpu else _CPU_SIZE
    images, turns = "{}x{}".format(*size), 30 if gpu else 5 if trains else 12
    options = {"images": images, "size": size, "batch": batch, "gpu": gpu, "bfloat16": gpu}
    ours = Side(case, {**options, "gin_params": gin_params}, turns)
    peer = Side(case, options | ({"proposals": 1000} if trains else {}), turns, is_peer=True)
    work = "training step" if trains else "inference"
    title = f"{'GPU' if gpu else 'CPU'}, same size of model, {images}: {work} at batch {batch}"
    return Row(name, title, ours, peer, target, as_rate=trains)


def _jpeg_to_detections() -> Iterator[Row]:
    photos = {"images": "photos", "size": _CPU_SIZE}
    lsc, torchvision = Side("api", _LSC), Side("jpeg", photos, is_peer=True)
    title = "`gin/lsc.gin`, JPEG to detections, against"
    yield Row("cpu/jpeg/torchvision", f"{title} torchvision", lsc, torchvision, _column(8, 3.5))
    for name, target in ("YOLOv8s", _column(1, None)), ("YOLO26n", None):
        yolo = Side("yolo", {**photos, "name": name.lower()}, is_peer=True)
        yield Row(f"cpu/jpeg/{name.lower()}", f"{title} {name}", lsc, yolo, target)
    for precision in ["float32"] + ["bfloat16"] * processor.has_fast_bfloat16():
        ours = Side("api", {**_LSC, "precision": precision})
        yield Row(f"cpu/jpeg/{precision}", f"{title} torchvision: {precision}", ours, torchvision)

    ours = Side("api", {"model": "default", "images": "3-people"})
    peer = Side("jpeg", photos | {"images": "3-people"}, is_peer=True)
    title = "`gin/full.gin` with 3 people, JPEG to detections, against torchvision"
    yield Row("cpu/people/torchvision", title, ours, peer, _column(4, 2))


def _shipped() -> Iterator[Row]:
    inputs = {"model": "shipped", "images": "photos"}
    auto, plain = Side("api", inputs, 6), Side("api", {**inputs, "precision": "float32"}, 6)
    title = "The shipped model, JPEG to detections, against float32"
    yield Row("cpu/shipped/float32", title, auto, plain, _column(3, 1.5))

    seconds = Side("command", {**inputs, "count": 1}, 3, process="start")
    importing = Side("import_tensorflow", {}, 3, process="start")
    title = "`ctx-tf predict` on one photo with the shipped model, against importing TensorFlow"
    yield Row("cpu/start/time", title, seconds, importing, 1)
    memory = Side("command_memory", inputs, 1, process="start")
    yield Row("cpu/start/memory", "Its peak memory, in MB", memory, None, 600, Kind.COUNT)


def _exports() -> Iterator[Row]:
    served = Side("saved_model", {"model": "export", "images": "photos"})
    peer = Side("jpeg", {"images": "photos", "size": _CPU_SIZE}, is_peer=True)
    title = "`gin/lsc.gin` as a SavedModel, JPEG to detections, against torchvision"
    yield Row("cpu/export/saved-model", title, served, peer, 2)
    size, title = Side("litert_size", {"model": "default"}, 1), "`gin/full.gin` for LiteRT, in MiB"
    yield Row("cpu/export/litert", title, size, None, 70, Kind.COUNT)


def _column(with_vnni: float, without: float | None) -> float | None:
    return with_vnni if processor.has_vnni() else without


def _layers() -> Iterator[Row]:
    roi_align = Side("pool", {}, is_peer=True, process="peer")
    modes = {"xla": ("XLA", "gathers"), "graph": ("plain graph", "`crop_and_resize`")}
    for name, (mode, kernel) in modes.items():
        pool = Side("pool", {"xla": name == "xla"}, process="layers")
        title = f"`RoiPool` by {kernel} ({mode}) against `roi_align`, 1,000 boxes"
        yield Row(f"cpu/layers/pool-{name}", title, pool, roi_align, 5)
    for name, (mode, _) in modes.items():
        table, written = (
            Side("relation_head", {"xla": name == "xla", "by_table": by_table}, process="layers")
            for by_table in (True, False)
        )
        title = f"Relation head against eq. 6-9 as written, 2,000 boxes ({mode})"
        yield Row(f"cpu/layers/relations-{name}", title, table, written, 5)


def _contexts() -> Iterator[Row]:
    inputs = {"model": "default", "images": "photos"}
    control, scene, person = (
        Side("contexts", {**inputs, "kept": kept}, 30, process="contexts")
        for kept in ([], ["local_scene"], ["person"])
    )
    title = "Local Scene Context, MIL included, against the control"
    yield Row("cpu/contexts/local-scene", title, scene, control, 0.05, Kind.OVERHEAD)
    title = "Person Context with 10 people against the control"
    yield Row("cpu/contexts/person", title, person, control, kind=Kind.OVERHEAD)


def _commands() -> Iterator[Row]:
    one, predict, evaluate = (
        Side(name, _LSC, 6, process="commands") for name in ("api", "predict", "evaluate")
    )
    title = "`predict` on a folder, drawings included, against one photo at a time"
    yield Row("cpu/commands/predict", title, predict, one, 1)
    title = "`evaluate` against one photo at a time"
    yield Row("cpu/commands/evaluate", title, evaluate, one, 0.15, Kind.OVERHEAD)
    pipeline = Side("pipeline", _LSC, 3, process="commands")
    title = "Input pipeline, a core"
    yield Row("cpu/commands/pipeline", title, pipeline, None, 150, Kind.RATE, as_rate=True)


def _whole_run(options: Mapping[str, Any]) -> Iterator[Row]:
    ours = Side("whole_run", options, turns=1)
    for frozen, (name, (size, words)) in itertools.product((False, True), _PEER_SIZES.items()):
        peer = Side(
            "step", {"images": "photos", "size": size, "batch": 2, "frozen": frozen}, 3, True
        )
        title = f"CPU, default model (the smaller), a whole training run; peer's steps at {words}"
        if frozen:
            name, title = f"{name}-frozen", f"{title}, trunk frozen"
        yield Row(f"training/run/{name}", title, ours, peer, None if frozen else 8, as_rate=True)


def _scaling(many: int) -> Iterator[Row]:
    ways = {
        "api": ("api", "Python API, an image", 3),
        "predict": ("command", "`predict`, the whole command", 1),
    }
    sizes = {"320px": "240x320", "12mp": "3000x4000"}
    for way, size, classes in itertools.product(ways, sizes, (5, 1200)):
        (case, words, turns), inputs = ways[way], {"model": f"{classes}-classes"}
        inputs["images"] = sizes[size]
        ours, one = (Side(case, {**inputs, "count": count}, turns) for count in (many, 1))
        title = f"{words}: {many} images against one, {sizes[size]}, {classes:,} classes"
        yield Row(f"scaling/{way}-{size}-{classes}", title, ours, one, kind=Kind.OVERHEAD)
    crowd, nobody = (Side("api", {"model": "default", "images": f"{n}-people"}, 6) for n in (50, 0))
    title = "`gin/full.gin` on the photos nearest to 50 people, against those nearest to none"
    yield Row("scaling/people", title, crowd, nobody, kind=Kind.OVERHEAD)


def _compilations(name: str, gpu: bool) -> Row:
    counted = Side("compilations", {"model": "default", "gpu": gpu}, turns=1)
    title = f"{'GPU' if gpu else 'CPU'}: traces and compilations for new sizes, with canvases warm"
    return Row(name, title, counted, None, 0, Kind.COUNT)
