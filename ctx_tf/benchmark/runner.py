"""Starting the workers, and having the sides of a set of rows take turns."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from ctx_tf.benchmark.rows import Row, Side
from ctx_tf.errors import UserError

logger = logging.getLogger(__name__)

MATERIALS = ("model", "images")
PEER_SCRIPT = Path(__file__).with_name("peer.py")
OUR_COMMAND = (sys.executable, "-P", "-m", "ctx_tf.benchmark")

_PAUSE_SECONDS = 0.05
"""Lets the last worker's threads stop spinning."""


@dataclass
class Measured:
    """What one side's turns gave."""

    values: list[float] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    memory: dict[str, int | None] = field(default_factory=dict)
    """Peak bytes on the "host" and the "gpu". Empty where the process was shared."""
    error: str | None = None


class Worker:
    """The runner's end of the protocol in worker.py."""

    def __init__(self, process: subprocess.Popen[str], log_name: str) -> None:
        self._process, self._log_name = process, log_name
        self.versions = self._read()

    def ask(self, case: str, options: Mapping[str, Any], turn: int | None) -> dict[str, Any]:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            request = json.dumps({"case": case, "options": options, "turn": turn})
            os.write(self._process.stdin.fileno(), f"{request}\n".encode())
        return self._read()

    def _read(self) -> dict[str, Any]:
        assert self._process.stdout
        # A library may print as it is imported, before the worker has claimed the output.
        line = next((line for line in self._process.stdout if line.startswith("{")), None)
        if line is None:
            status = self._process.wait()
            raise UserError(f"A worker ended with status {status}. See {self._log_name}.")
        reply = json.loads(line)
        if "error" in reply:
            raise UserError(reply["error"])
        return reply


@dataclass
class Runner:
    workspace: Path
    log: IO[str]
    peer_command: Sequence[str] | None = None
    most_turns: int | None = None
    our_command: Sequence[str] = OUR_COMMAND
    versions: dict[str, str] = field(default_factory=dict)

    @contextlib.contextmanager
    def worker(self, is_peer: bool = False, gpu: bool = False) -> Iterator[Worker]:
        """A worker that sees the first GPU or none."""
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        env = os.environ | {
            "CUDA_VISIBLE_DEVICES": first_gpu if gpu else "",
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # The peer needs room on the same card.
            "PYTHONPATH": "" if is_peer else str(Path(__file__).parents[2]),
        }
        command, pipe = self.peer_command if is_peer else self.our_command, subprocess.PIPE
        assert command
        options = {"stdin": pipe, "stdout": pipe, "stderr": self.log, "env": env}
        with subprocess.Popen(command, text=True, **options) as process:  # type: ignore[call-overload]
            try:
                worker = Worker(process, self.log.name)
                self.versions |= worker.versions
                yield worker
            finally:
                process.kill()

    def sides(self, rows: Sequence[Row]) -> list[Side]:
        """Each once, and the peer's only if there is a peer."""
        every = dict.fromkeys(side for row in rows for side in (row.ours, row.other))
        return [side for side in every if side and (self.peer_command or not side.is_peer)]

    def prepare(self, rows: Sequence[Row], **options: Any) -> None:
        """Makes the models and image folders that the rows name."""
        sides = self.sides(rows)
        names = sorted({s.options[key] for s in sides for key in MATERIALS if key in s.options})
        if names:
            logger.info("Preparing: %s.", ", ".join(names))
            with self.worker() as worker:
                options |= {"workspace": str(self.workspace), "names": names}
                worker.ask("prepare", options, None)

    def measure(self, rows: Sequence[Row]) -> dict[Side, Measured]:
        """Warms each side up, then has them take turns, in an order that reverses every round.

        Only one works at a time. A side that fails keeps its error, and the others go on.
        """
        results = {side: Measured() for side in self.sides(rows)}
        workers: dict[Side | str, Worker] = {}
        turns = {side: min(side.turns, self.most_turns or side.turns) for side in results}
        with contextlib.ExitStack() as stack:

            def take(side: Side, turn: int | None) -> None:
                if (key := side.process or side) not in workers:
                    started = self.worker(side.is_peer, side.options.get("gpu", False))
                    workers[key] = stack.enter_context(started)
                folders = {k: self.workspace / v for k, v in side.options.items() if k in MATERIALS}
                options = {**side.options, **{k: str(path) for k, path in folders.items()}}
                time.sleep(_PAUSE_SECONDS)
                if reply := workers[key].ask(side.case, options, turn):
                    results[side].values.append(reply["value"])
                    results[side].facts = reply["facts"]
                    results[side].memory = {} if side.process else reply["memory"]

            for turn in None, *range(max(turns.values())):
                for side in reversed(results) if (turn or 0) % 2 else results:
                    if results[side].error is None and (turn or 0) < turns[side]:
                        try:
                            take(side, turn)
                        except UserError as error:
                            results[side] = Measured(error=str(error))
        return results
