import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.random import _sfc64

LOADED = (
    "import ctx_tf, sys; assert 'tensorflow' not in sys.modules;"
    " print(open('/proc/self/maps').read())"
)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has CUDA wheels.")
def test_importing_the_package_loads_cusolver_and_passes_over_a_broken_library(tmp_path):
    cusolver = tmp_path / "nvidia/cusolver/lib/libcusolver.so.11"
    nvrtc = tmp_path / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
    for library in cusolver, nvrtc:
        library.parent.mkdir(parents=True)
    (tmp_path / "nvidia/__init__.py").touch()
    shutil.copy(_sfc64.__file__, cusolver)  # Any shared library will do.
    nvrtc.write_text("cut short")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    maps = subprocess.check_output(
        [sys.executable, "-c", LOADED], cwd=Path(__file__).parents[1], env=env, text=True
    )
    assert str(cusolver) in maps
