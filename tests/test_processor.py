import os
import platform
import subprocess
import sys

import pytest

from ctx_tf import hardware, processor
from ctx_tf.errors import UserError

ALDER_LAKE = "avx2 avx_vnni"
ZEN_3 = "avx2 sse4a"
ZEN_5 = "avx2 sse4a avx512bw avx512_bf16"
XEON = "avx2 avx512bw avx512_bf16"


def pretend(monkeypatch, flags, machine="x86_64"):
    monkeypatch.setattr(processor, "_flags", lambda: set(flags.split()))
    monkeypatch.setattr(platform, "machine", lambda: machine)


@pytest.mark.parametrize(
    ("flags", "fast"), [(ZEN_3, False), (ZEN_5, True), (XEON, False), (f"{XEON} amx_bf16", True)]
)
def test_bfloat16_is_the_default_only_where_it_is_faster(monkeypatch, flags, fast):
    monkeypatch.setattr(processor, "has_slow_onednn", lambda: False)
    pretend(monkeypatch, flags)
    assert (hardware.choose_hardware().dtype_policy == "mixed_bfloat16") == fast


@pytest.mark.parametrize(
    ("flags", "machine", "given", "expected"),
    [
        (ALDER_LAKE, "x86_64", None, "0"),
        ("", "AMD64", None, "0"),
        (ALDER_LAKE, "x86_64", "1", "1"),
        (XEON, "x86_64", None, None),
        ("", "arm64", None, None),
    ],
)
def test_onednn_is_turned_off_on_x86_without_avx512(monkeypatch, flags, machine, given, expected):
    pretend(monkeypatch, flags, machine)
    monkeypatch.setattr(os, "environ", {"TF_ENABLE_ONEDNN_OPTS": given} if given else {})
    processor.avoid_slow_onednn()
    assert os.environ.get("TF_ENABLE_ONEDNN_OPTS") == expected


def test_importing_the_package_turns_it_off_before_tensorflow_looks():
    script = (
        "import pathlib, platform; platform.machine = lambda: 'AMD64';"
        " exists, pathlib.Path.exists = pathlib.Path.exists, lambda path: False;"
        " import ctx_tf; pathlib.Path.exists = exists;"
        " from tensorflow.python.util import _pywrap_util_port as port; print(port.IsMklEnabled())"
    )
    env = {name: value for name, value in os.environ.items() if name != "TF_ENABLE_ONEDNN_OPTS"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == "False\n"


def test_slow_onednn_that_was_on_before_the_import_is_refused(monkeypatch):
    monkeypatch.setattr(hardware._pywrap_util_port, "IsMklEnabled", lambda: True)
    monkeypatch.setattr(hardware.tf.config, "get_visible_devices", lambda _: [])
    for flags, setting in (XEON, "0"), (ALDER_LAKE, "1"):
        pretend(monkeypatch, flags)
        monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", setting)
        assert hardware.choose_hardware().replicas == 1
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    with pytest.raises(UserError, match="Import ctx_tf before TensorFlow"):
        hardware.choose_hardware()
