"""Trains every form of context on one base detector, and tabulates each against the control.

Person Context has the pooled predictor, so that no form has a second pretrained network.
Finished runs are kept, so the same command resumes.
"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import ctx_tf
from ctx_tf.data.dataset import Dataset
from ctx_tf.data.readers import read_dataset
from ctx_tf.evaluation.coco import match
from ctx_tf.evaluation.outputs import METRICS, percent
from ctx_tf.evaluation.precision import weighted_average_precision
from ctx_tf.evaluation.runs import read_runs
from ctx_tf.evaluation.statistics import difference, mean_defined, resample

SHARED_STAGES = "train.stages = [@base/Stage(), @add_ons/Stage()]"
SEEDED_STAGES = "train.stages = [@prior/Stage(), @mil/Stage(), @context/Stage(), {}]"
LINKS = "@links/Stage()"
"""Links change no AP, so only the first seed trains them."""
COLUMNS = "AP50", "Small objects, AP50", "Add-ons, AP50"


class Form(NamedTuple):
    title: str
    files: Sequence[str]
    bindings: Sequence[str] = ()
    start: str | None = None
    """An earlier form whose finished stages it reuses."""
    every_seed: bool = True


LSC, POOLED = "gin/lsc.gin", "gin/pooled.gin"
PERSON = "gin/person.gin", POOLED
SAME_BASE = "BoxCoder.per_class = False", "DetectionLoss.knee = 0.2", "Detector.refit = False"
FORMS = {
    "control": Form("Control", [LSC, "gin/control.gin"]),
    "full": Form("Both contexts", ["gin/full.gin", POOLED]),
    "lsc": Form("Local Scene Context", [LSC], start="full"),
    "person": Form("Person Context", PERSON, every_seed=False),
    "global": Form("Global context", [LSC, "gin/global.gin"], start="lsc"),
    "coarse": Form("Coarse", [LSC, "gin/paper/coarse.gin"], (), "lsc", False),
    "linear": Form("Linear", [LSC, "gin/paper/linear.gin"], (), "lsc", False),
    "paper": Form("The paper's form", [LSC, "gin/paper/form.gin"], SAME_BASE, "lsc", False),
    "neighbourhood": Form("Neighbourhood", [LSC, "gin/neighbourhood.gin"], every_seed=False),
}


def train_forms(dataset: Dataset, args: argparse.Namespace) -> dict[str, list[Path]]:
    """Each form's run folders, one for each of its seeds."""

    def run(name: str, files: Sequence[str], bindings: Sequence[str], start: Path | None) -> Path:
        folder = args.runs_dir / name
        if not (folder / METRICS).exists():
            bindings = [*bindings, "Loop.validations = 0", *args.gin_params]
            ctx_tf.train(dataset, files, bindings, folder, init_from=start)
        return folder

    shared = run("shared", PERSON, [SHARED_STAGES], args.init_from)
    folders: dict[str, list[Path]] = {name: [] for name in FORMS if name in args.forms}
    for seed in range(args.seeds):
        for name, own in folders.items():
            form = FORMS[name]
            if form.every_seed or not seed:
                start = folders[form.start][seed] if form.start in folders else shared
                stages = SEEDED_STAGES.format("" if seed else LINKS)
                bindings = [*form.bindings, stages, f"train.seed = {seed}"]
                own.append(run(f"{name}-{seed}", form.files, bindings, start))
    return folders


def resampled(folder: Path, shared: Path) -> NDArray[np.floating]:
    """[columns, 1 + resamples]: a run's scores, on the same resamples of images as any other's."""
    runs = read_runs([shared, folder])
    assert runs.roles is not None
    weights, found = resample(len(runs.examples)), list(runs.detections.values())[-1]
    plain, small = (
        weighted_average_precision(match(runs.categories, runs.examples, found, size=size), weights)
        for size in ("", "s")
    )
    add_ons = [category.name in runs.roles.add_ons for category in runs.categories]
    return np.stack([mean_defined(ap[:, 0]) for ap in (plain, small, plain[..., add_ons])])


def table(scores: dict[str, NDArray[np.floating]]) -> str:
    """Markdown from each form's scores [seeds, columns, 1 + resamples]."""

    def gain(ours: NDArray[np.floating], theirs: NDArray[np.floating]) -> str:
        found = difference(theirs[: len(ours)].mean(axis=0), ours.mean(axis=0))
        if found.value is None or found.interval is None:
            return "-"
        return "{:+.1f} ({:+.1f} to {:+.1f})".format(*100 * np.r_[found.value, found.interval])

    rows = [["Form", "Seeds", *(title for c in COLUMNS for title in (c, "Gain"))]]
    rows.append(["---"] * len(rows[0]))
    for name, own in scores.items():
        rows.append([FORMS[name].title, str(len(own))])
        for ours, theirs in zip(own.swapaxes(0, 1), scores["control"].swapaxes(0, 1), strict=True):
            rows[-1] += [
                percent(ours[:, 0].mean()),
                "" if name == "control" else gain(ours, theirs),
            ]
    text = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    if {"lsc", "global"} <= scores.keys():
        ahead = gain(scores["lsc"][:, 0], scores["global"][:, 0])
        text += f"\nLocal Scene Context over global context, AP50: {ahead}.\n"
    return text


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--runs_dir", type=Path, default=Path("runs", "context"))
    parser.add_argument("--init_from", type=Path, help="a run whose base stage can be reused")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--gin_params", action="append", default=[])
    args = parser.parse_args(argv)
    args.forms = {"control", *args.forms}
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    shared = args.runs_dir / "shared"
    folders = train_forms(read_dataset(args.data), args)
    text = table({k: np.stack([resampled(f, shared) for f in own]) for k, own in folders.items()})
    (args.runs_dir / "results.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
