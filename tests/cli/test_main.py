import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ctx_tf.cli
from ctx_tf.cli.main import build_parser, main

ROOT = Path(__file__).parents[2]
COMMAND = '''"""Says hello."""
import logging
import gin
from ctx_tf.errors import UserError

def add_arguments(parser):
    parser.add_argument("--name")

def refuse():
    raise UserError("No such class. Try cat.")

def run(args):
    {body}
'''


@pytest.fixture
def hello(tmp_path, monkeypatch):
    """Makes `hello`, with a given body, the only command, and runs it."""

    def run(body, *argv):
        (tmp_path / "hello.py").write_text(COMMAND.format(body=body))
        return main(["hello", *argv])

    monkeypatch.setattr(ctx_tf.cli, "__path__", [str(tmp_path)])
    yield run
    sys.modules.pop("ctx_tf.cli.hello", None)


def test_a_command_logs_once_and_plainly(hello, capsys, caplog):
    assert hello("logging.getLogger(__name__).info('hi %s', args.name)", "--name=Zoë") == 0
    assert capsys.readouterr().err == "hi Zoë\n"
    assert not caplog.records
    assert logging.getLogger("ctx_tf").propagate


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("refuse()", 1, "Error: No such class. Try cat."),
        ("gin.configurable(refuse)()", 1, "Error: No such class. Try cat."),
        ("open('no/such.json')", 1, "Error: no/such.json: No such file or directory"),
        ("raise KeyboardInterrupt", 130, "Interrupted."),
    ],
)
def test_failures_become_one_line(hello, capsys, body, status, message):
    assert hello(body) == status
    assert capsys.readouterr().err == message + "\n"


def test_a_bug_keeps_its_traceback(hello):
    with pytest.raises(ZeroDivisionError):
        hello("1 / 0")


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from ctx_tf.cli.main import build_parser; build_parser().format_help();"
        "print({'numpy', 'tensorflow', 'keras'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


@pytest.mark.parametrize("name", re.findall(r"^    (\w+)", build_parser().format_help(), re.M))
def test_each_command_has_a_script_that_runs_from_any_folder(name, tmp_path):
    script = ROOT / "scripts" / f"{name}.py"
    text = subprocess.check_output([sys.executable, script, "--help"], cwd=tmp_path, text=True)
    assert text.startswith(f"usage: ctx-tf {name}")
