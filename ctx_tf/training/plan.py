"""The stages that a run takes, each with a key that says when another run's is the same."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ctx_tf.data.digests import digest, label_arrays, proposed_arrays
from ctx_tf.errors import UserError
from ctx_tf.layers.base import describe
from ctx_tf.models.detector import Detector
from ctx_tf.training.batches import Feed
from ctx_tf.training.stages import Schedule, Stage

BASE_PARTS = ("trunk", "neck", "proposer", "head", "first_pass")


class Planned(NamedTuple):
    schedule: Schedule
    parts: tuple[str, ...]
    """The parts that it trains."""
    key: str


def describe_data(detector: Detector, feed: Feed) -> str:
    """A digest of the classes, pixels, boxes and any proposals from files.

    Links count only for the stages that use them.
    """
    data = [detector.classes, feed.digests, label_arrays(feed.examples)]
    if detector.takes_boxes:
        data.append([e.proposals and proposed_arrays(e.proposals) for e in feed.examples])
    return digest(data)


def describe_stage(schedule: Schedule) -> dict[str, Any]:
    objectives = {type(o).__name__: dataclasses.asdict(o) for o in schedule.stage.objectives}
    settings = {**vars(schedule.stage), "objectives": objectives}
    return dict(describe({**settings, "global_batch": schedule.batch_size}))


def plan_stages(
    detector: Detector, stages: Sequence[Stage], feed: Feed, data: str, seed: int
) -> list[Planned]:
    """A key covers the stage, the data, and the settings and history of each part it depends on.

    So a base stage has one key whichever contexts follow it.
    """
    if len({stage.name for stage in stages}) < len(stages):
        raise UserError("Each stage needs a name of its own.")
    parts, plan = detector.parts(), list[Planned]()
    contexts = {context.name: context for context in detector.contexts}
    for stage in stages:
        objectives = [objective for objective in stage.objectives if objective.reads(detector)]
        learns = tuple(name for name in stage.learns if name in parts)
        if not (objectives and learns):
            continue
        names = {*BASE_PARTS, *learns, *(n for o in objectives for n in o.depends_on(detector))}
        names |= {part for name in names & set(contexts) for part in contexts[name].parts()}
        layers = {**parts, **contexts, "coder": detector.coder}
        settings = {n: _settings(layers[n]) for n in (*names, "coder") if n in layers}
        history = [earlier.key for earlier in plan if names & set(earlier.parts)]
        links = [example.owners for example in feed.examples] if "add_ons" in names else None
        roles = [detector.person, detector.add_ons, links] if links else None
        schedule = Schedule(stage, len(feed.examples), feed.hardware.global_batch(stage.batch_size))
        key = digest(
            [describe_stage(schedule), data, roles, seed, detector.canvases, settings, history]
        )
        plan.append(Planned(schedule, learns, key))
    if not plan:
        raise UserError("None of train.stages has anything to train in this detector.")
    return plan


def _settings(layer: Any) -> Any:
    """Keras's own layers take their settings from the part that made them."""
    return describe(layer) if hasattr(layer, "settings") else None
