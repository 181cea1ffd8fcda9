"""The process that times one side of a row. The peer imports this too, so it needs only Python.

A worker first writes its versions. Then it answers each request, both being lines of JSON:

    {"case": NAME, "options": {...}, "turn": null}  ->  builds the case and warms it up
    {"case": NAME, "options": {...}, "turn": 3}     ->  {"value", "facts", "memory"}, or {"error"}

As a script, it runs the command in its arguments and writes that one's seconds and peak bytes.
"""

import json
import os
import random
import resource
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

TURN_SECONDS = 0.25
POOL_MAP, POOL_STRIDE, POOL_BOXES = (60, 80, 256), 8, 1000
PHOTOS_IN_TURN = 6
LABELS_FILE = "labels.json"


class Case(NamedTuple):
    call: Callable[[int], Any]
    """Does the work of a turn, given its number, and returns once the device has finished."""
    facts: Mapping[str, Any] = {}
    """What a reader needs to judge the figure."""
    warm_ups: int = 2
    divisor: int = 1
    """The images in a call, where the figure is for one."""
    measures_itself: bool = False
    """`call` returns the figure, and is called once a turn."""


def take_turn(case: Case, turn: int, clock: Callable[[], float] = time.perf_counter) -> float:
    """The seconds of a call. A short call is repeated, and its median taken."""
    if case.measures_itself:
        return case.call(turn) / case.divisor
    times = list[float]()
    while sum(times) < TURN_SECONDS:
        start = clock()
        case.call(turn)
        times.append(clock() - start)
    return statistics.median(times) / case.divisor


def serve(
    cases: Mapping[str, Callable[..., Case]],
    versions: Mapping[str, str],
    gpu_peak: Callable[[], int | None],
) -> None:
    """Answers until its input ends. Whatever else is printed goes to the standard error."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    built: dict[str, Case] = {}

    def answer(case: str, options: dict[str, Any], turn: int | None) -> dict[str, Any]:
        key = json.dumps([case, options])
        if turn is None:
            built[key] = cases[case](**options)
            for warm_up in range(built[key].warm_ups):
                built[key].call(warm_up)
            return {}
        value = take_turn(built[key], turn)
        memory = {"host": _peak_bytes(resource.RUSAGE_SELF), "gpu": gpu_peak()}
        return {"value": value, "facts": dict(built[key].facts), "memory": memory}

    print(json.dumps(dict(versions)), file=replies, flush=True)
    for line in sys.stdin:
        try:
            reply = answer(**json.loads(line))
        except Exception as error:
            traceback.print_exc()
            reply = {"error": str(error).strip().partition("\n")[0] or type(error).__name__}
        print(json.dumps(reply), file=replies, flush=True)


def seeded_boxes(count: int, height: int = 480, width: int = 640) -> list[list[float]]:
    """The same boxes in any environment, with sides from 3% to 80% of the image's."""
    draw, boxes = random.Random(count), []
    for _ in range(count):
        w, h = (side * 0.8 * 0.04 ** draw.random() for side in (width, height))
        x, y = draw.uniform(0, width - w), draw.uniform(0, height - h)
        boxes.append([x, y, x + w, y + h])
    return boxes


def _peak_bytes(who: int) -> int:
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    started = time.perf_counter()
    subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
    print(json.dumps([time.perf_counter() - started, _peak_bytes(resource.RUSAGE_CHILDREN)]))
