import pytest

from ctx_tf.benchmark import report
from ctx_tf.benchmark.rows import Kind, Row, Side, all_rows, select
from ctx_tf.benchmark.runner import Measured

ROWS = all_rows([], 32, {})


def recorded(kind, target, ours, other=(), **options):
    first, second = Side("a", {}), Side("b", {})
    row = Row("a/b", "Work", first, second if other else None, target, kind, **options)
    return row, report.record(row, {first: Measured(ours), second: Measured(list(other))})


def test_spread_is_the_median_and_quartiles():
    assert report.spread([9, 1, 100, 3, 5]) == {"median": 5, "low": 3, "high": 9}


@pytest.mark.parametrize(
    ("kind", "target", "ours", "other", "median", "met"),
    [
        (Kind.SPEED_UP, 2, [1, 2, 10], [3, 30, 11], 3, True),  # The medians' ratio is 5.5.
        (Kind.SPEED_UP, 2, [2], [3], 1.5, False),
        (Kind.SPEED_UP, 8, [1], [7, 8, 30], 8, True),
        (Kind.OVERHEAD, 0.05, [1.04, 2.08, 9], [1, 2, 3], 0.04, True),
        (Kind.OVERHEAD, 0.05, [1.06], [1], 0.06, False),
        (Kind.OVERHEAD, None, [1], [2], -0.5, None),
        (Kind.RATE, 150, [0.005], [], 200, True),
        (Kind.RATE, 150, [0.01], [], 100, False),
        (Kind.COUNT, 0, [0], [], 0, True),
        (Kind.COUNT, 0, [2], [], 2, False),
    ],
)
def test_a_result_is_the_median_over_rounds(kind, target, ours, other, median, met):
    _, found = recorded(kind, target, ours, other)
    assert found["result"]["median"] == pytest.approx(median)
    assert found["met"] is met


def test_the_table_shows_units_spread_memory_facts_and_failures():
    timed = recorded(Kind.OVERHEAD, 0.05, [0.11, 0.12, 0.13], [0.1, 0.1, 0.1])
    timed[1]["ours"] |= {"memory": {"host": 1.5e9, "gpu": 4e9}, "facts": {"people": 10}}
    timed[1]["against"]["memory"] = {"host": 2e9, "gpu": None}
    rate = recorded(Kind.RATE, 150, [0.005], as_rate=True)
    failed = recorded(Kind.SPEED_UP, 3, [], [1])
    failed[1]["ours"]["error"] = "No GPU."
    assert report.markdown([timed, rate, failed], {"cores": 2}).splitlines()[2:] == [
        "| Work (`a/b`) | 120.0 ms (115.0 to 125.0) | 100.0 ms | +20.0% (+15.0% to +25.0%)"
        " | at most +5% | no | 1.5 + 4.0 on the GPU / 2.0 |",
        "| Work (`a/b`) | 200.00 images/s |  | 200 | at least 150 | yes |  |",
        "| Work (`a/b`) | failed | 1000.0 ms |  | at least 3x |  |  |",
        "",
        "- `a/b`, ours: people: 10",
        "- `a/b`, ours: No GPU.",
        "- Machine and settings: cores: 2",
    ]


def test_rows_are_chosen_by_whole_parts_of_their_names():
    def names(*patterns):
        return [row.name for row in select(ROWS, patterns)]

    assert names("gpu") == ["gpu/batch-1", "gpu/batch-8", "gpu/step", "gpu/compilations"]
    assert names("training/run/same", "cpu/*/pool-*") == [
        "cpu/layers/pool-xla",
        "cpu/layers/pool-graph",
        "training/run/same",
    ]
    assert len(set(names("cpu", "gpu", "training", "scaling"))) == len(ROWS)


def test_both_sides_of_a_row_get_the_same_images_sizes_and_precision():
    pairs = [(r.ours.options, r.other.options) for r in ROWS if r.other and r.other.is_peer]
    shared = [(ours[key], peer[key]) for ours, peer in pairs for key in ours.keys() & peer.keys()]
    assert len(shared) > 20
    assert all(ours == peer for ours, peer in shared)
