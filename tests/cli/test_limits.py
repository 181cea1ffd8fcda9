"""Commands keep the distance limits that a model was trained, or a run scored, with."""

import json
from dataclasses import replace

import pytest
from scoring_cases import example, found

from ctx_tf.data.attachments import Roles, with_required_items
from ctx_tf.data.dataset import Category
from ctx_tf.evaluation import outputs
from ctx_tf.evaluation.runs import read_runs

CATEGORIES = Category(1, "person"), Category(2, "sports ball")
ROLES = Roles("person", ("sports ball",), max_distance=0.2)


@pytest.mark.parametrize("limits", [{}, {"sports ball": 0.5}])
def test_required_items_replace_nothing_else(limits):
    roles = replace(ROLES, class_distances=limits)
    assert with_required_items(roles, CATEGORIES, ["Sports Ball"]) == replace(
        roles, required_items=("sports ball",)
    )


@pytest.mark.parametrize("stated", [{}, {"class_distances": {"sports ball": 0.5}}])
def test_runs_are_compared_under_their_own_limits(tmp_path, stated):
    scored = CATEGORIES, [example([(0, (0, 0, 50, 200))])], [found([])]
    metrics = json.loads(json.dumps(outputs.evaluate(*scored, roles=ROLES)))
    del metrics["roles"]["class_distances"]
    metrics["roles"] |= stated
    folders = [tmp_path / name for name in "ab"]
    for folder in folders:
        outputs.write_evaluation(folder, *scored, metrics)
    assert read_runs(folders).roles == replace(ROLES, **stated)
