import pytest
from runs import train


@pytest.mark.parametrize(
    ("file", "binding", "named"),
    [
        ("gin/nowhere.gin", "train.seed=1", "no gin file gin/nowhere.gin"),
        ("gin/lsc.gin", "Rpn.cuont=3", "cuont"),
        ("gin/lsc.gin", "Rnp.count=3", "Rnp"),
        ("gin/lsc.gin", "Rpn.count=(3", "gin config"),
        ("gin/lsc.gin", "bsae/Stage.epochs=3", "bsae"),
        ("gin/lsc.gin", "base/Stage.learns=['nekc']", "nekc"),
        ("gin/lsc.gin", "base/Stage.epochs='6'", "base/Stage.epochs cannot be '6'"),
        ("gin/lsc.gin", "Rpn.count=0", "Rpn.count cannot be 0"),
        ("gin/lsc.gin", "Detector.trunk=@PlainTrunk", "Detector.trunk needs @PlainTrunk()"),
        ("gin/lsc.gin", "Detector.trunk=@Fpn()", "Detector.trunk cannot be @Fpn()"),
        ("gin/lsc.gin", "Detector.contexts=[@PersonContext]", "needs @PersonContext()"),
        ("gin/lsc.gin", "Stage.flip='False'", "Stage.flip cannot be 'False'"),
        ("gin/lsc.gin", "train.calibration_share=10", "train.calibration_share cannot be 10"),
        ("gin/lsc.gin", "Rpn.count=%MISSING", "%MISSING"),
        ("gin/person.gin", "choose_roles.add_ons=3", "choose_roles.add_ons cannot be 3"),
        ("gin/control.gin", "train.seed=1", "overlay"),
        ("gin/person.gin", "choose_roles.person='worker'", "worker"),
    ],
)
def test_a_mistake_in_the_config_is_named(tmp_path, capsys, file, binding, named):
    assert train(tmp_path, file, params=[binding]) == 1
    assert named in capsys.readouterr().err.partition("Error: ")[2].splitlines()[0]


def test_a_folder_of_other_files_is_left_alone(tmp_path, capsys):
    (tmp_path / "metrics.json").write_text("mine")
    assert train(tmp_path, "gin/lsc.gin") == 1
    assert "holds other files" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.json"]
