"""The stages that a run takes, each with a key that says when another run's is the same."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ctx_tf.data.digests import digest, label_arrays, proposed_arrays
from ctx_tf.data.views import Views
from ctx_tf.errors import UserError
from ctx_tf.hardware import Hardware
from ctx_tf.layers.base import describe
from ctx_tf.models import Context
from ctx_tf.models.detector import Detector
from ctx_tf.models.forward_pass import BASE_PARTS
from ctx_tf.training.stages import Schedule, Stage


class Planned(NamedTuple):
    schedule: Schedule
    parts: tuple[str, ...]
    """The parts that it trains."""
    key: str


def describe_data(detector: Detector, views: Views) -> str:
    """A digest of the classes, pixels, boxes and any proposals from files.

    Links count only for the stages that use them.
    """
    data = [detector.classes, views.digests, label_arrays(views.examples)]
    if detector.takes_boxes:
        data.append([e.proposals and proposed_arrays(e.proposals) for e in views.examples])
    return digest(data)


def describe_stage(schedule: Schedule) -> dict[str, Any]:
    objectives = {type(o).__name__: dataclasses.asdict(o) for o in schedule.stage.objectives}
    settings = dataclasses.asdict(schedule.stage) | {"objectives": objectives}
    return dict(describe({**settings, "global_batch": schedule.batch_size}))


def plan_stages(
    detector: Detector,
    stages: Sequence[Stage],
    views: Views,
    hardware: Hardware,
    data: str,
    seed: int,
) -> list[Planned]:
    """A key covers the stage, the data, and the settings and history of each part it depends on.

    So a base stage has one key whichever contexts follow it.
    """
    if len({stage.name for stage in stages}) < len(stages):
        raise UserError("Each stage needs a name of its own.")
    parts, plan = detector.parts(), list[Planned]()
    contexts = {context.name: context for context in detector.contexts}
    _refuse_unknown_parts(detector, stages)
    named = {name for stage in stages for name in stage.learns}
    unnamed = [name for name in contexts if name in parts and name not in named]
    for stage in stages:
        if "final" in stage.learns and unnamed:
            stage = dataclasses.replace(stage, learns=[*stage.learns, *unnamed])
        objectives = [objective for objective in stage.objectives if objective.applies_to(detector)]
        learns = tuple(name for name in stage.learns if name in parts)
        if not (objectives and learns):
            continue
        names = {*BASE_PARTS, *learns, *(n for o in objectives for n in o.depends_on(detector))}
        names |= {part for name in names & set(contexts) for part in contexts[name].parts()}
        layers = {**parts, **contexts, "coder": detector.coder}
        settings = {n: describe(layers[n]) for n in (*names, "coder") if n in layers}
        settings |= {"refit": detector.refit} if "final" in names else {}
        history = [earlier.key for earlier in plan if names & set(earlier.parts)]
        links = [example.owners for example in views.examples] if "add_ons" in names else None
        roles = [detector.base.person, detector.base.add_ons, links] if links else None
        schedule = Schedule(stage, len(views.examples), hardware.global_batch(stage.batch_size))
        key = digest(
            [describe_stage(schedule), data, roles, seed, detector.canvases, settings, history]
        )
        plan.append(Planned(schedule, learns, key))
    if not plan:
        raise UserError("None of train.stages has anything to train in this detector.")
    return plan


def _refuse_unknown_parts(detector: Detector, stages: Sequence[Stage]) -> None:
    """A stage may name the parts of a context that is switched off, but not a misspelt one."""
    known, kinds = {*BASE_PARTS, *detector.parts()}, Context.__subclasses__()
    for kind in kinds:
        known.update(kind.part_names or [kind.usual_name()])
        kinds += kind.__subclasses__()
    for stage in stages:
        if unknown := {*stage.learns, *dict(stage.rate_factors)} - known:
            raise UserError(
                f"Stage {stage.name!r} names unknown parts {sorted(unknown)}. The parts are:"
                f" {', '.join(detector.parts())}."
            )
