"""From the sides' turns to each row's figure, and from those to the table."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ctx_tf import processor
from ctx_tf.benchmark.rows import Kind, Row, Side
from ctx_tf.benchmark.runner import Measured

Record = dict[str, Any]

_FORMS = {
    Kind.SPEED_UP: ("{:.2f}x", "at least {:g}x"),
    Kind.OVERHEAD: ("{:+.1%}", "at most {:+.0%}"),
    Kind.RATE: ("{:.0f}", "at least {:g}"),
    Kind.COUNT: ("{:.0f}", "at most {:g}"),
}
_COLUMNS = ("Row", "Ours", "Against", "Result", "Target", "Met", "Peak GB, ours / against")


def spread(values: Any) -> dict[str, float]:
    low, median, high = np.percentile(values, [25, 50, 75]).tolist()
    return {"median": median, "low": low, "high": high}


def figures(kind: Kind, ours: Sequence[float], other: Sequence[float]) -> Any:
    """The row's figure in each round, so that a drift which slows both sides cancels."""
    if kind is Kind.COUNT or kind is Kind.RATE:
        return np.array(ours) if kind is Kind.COUNT else 1 / np.array(ours)
    if not ours or not other:
        return np.array([])
    return np.divide(other, ours) if kind is Kind.SPEED_UP else np.divide(ours, other) - 1


def record(row: Row, results: Mapping[Side, Measured]) -> Record:
    """A row as the JSON file holds it. The sides' values are seconds, or a count."""
    ours, other = results[row.ours], results.get(row.other) if row.other else None
    rounds = figures(row.kind, ours.values, other.values if other else [])
    result, met = spread(rounds) if len(rounds) else None, None
    if result and row.target is not None:
        more_is_better = row.kind in (Kind.SPEED_UP, Kind.RATE)
        met = result["median"] >= row.target if more_is_better else result["median"] <= row.target
    return {
        "name": row.name,
        "title": row.title,
        "kind": row.kind.name.lower(),
        "ours": asdict(ours),
        "against": other and asdict(other),
        "result": result,
        "target": row.target,
        "met": met,
    }


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    without_vnni = "AVX2 only" if processor.has_avx2() else "neither VNNI nor AVX2"
    return {
        "CPU": named[1] if named else platform.machine(),
        "int8": "VNNI" if processor.has_vnni() else without_vnni,
        "cores": processor.cores(),
        "GB of memory": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9),
        "system": platform.system(),
        "python": platform.python_version(),
    }


def markdown(rows: Sequence[tuple[Row, Record]], about: Mapping[str, Any]) -> str:
    """The table with medians and quartiles, then facts about its rows and the machine."""
    table = [_COLUMNS, ["---"] * len(_COLUMNS), *(_cells(*pair) for pair in rows)]
    lines = [f"| {' | '.join(cells)} |" for cells in table]
    notes: dict[Side | None, str] = {}  # A side that rows share is described under the first.
    for row, found in rows:
        for name, side in ("ours", row.ours), ("against", row.other):
            if found[name] and (text := found[name]["error"] or _listed(found[name]["facts"])):
                notes.setdefault(side, f"- `{row.name}`, {name}: {text}")
    last = f"- Machine and settings: {_listed(about)}"
    return "\n".join([*lines, "", *notes.values(), last, ""])


def _cells(row: Row, found: Record) -> list[str]:
    form, target = _FORMS[row.kind]
    sides = [side for side in (found["ours"], found["against"]) if side]
    absent = "no peer" if row.other else ""
    return [
        f"{row.title} (`{row.name}`)",
        _side(row, found["ours"]),
        _side(row, found["against"]) if found["against"] else absent,
        _with_quartiles(found["result"], form) if found["result"] else "",
        "" if row.target is None else target.format(row.target),
        {None: "", True: "yes", False: "no"}[found["met"]],
        " / ".join(_memory(side["memory"]) for side in sides if side["memory"]),
    ]


def _side(row: Row, side: Record) -> str:
    if side["error"]:
        return "failed"
    values = np.array(side["values"])
    if row.kind is Kind.COUNT:
        return _with_quartiles(spread(values), "{:.0f}")
    if row.as_rate:
        return _with_quartiles(spread(1 / values), "{:.2f}", " images/s")
    return _with_quartiles(spread(1000 * values), "{:.1f}", " ms")


def _with_quartiles(found: Mapping[str, float], form: str, unit: str = "") -> str:
    median, low, high = (form.format(found[key]) for key in ("median", "low", "high"))
    return median + unit + ("" if low == high else f" ({low} to {high})")


def _memory(peaks: Mapping[str, int]) -> str:
    host = f"{peaks['host'] / 1e9:.1f}"
    return f"{host} + {peaks['gpu'] / 1e9:.1f} on the GPU" if peaks["gpu"] else host


def _listed(facts: Mapping[str, Any]) -> str:
    return "; ".join(f"{name}: {value}" for name, value in facts.items())
