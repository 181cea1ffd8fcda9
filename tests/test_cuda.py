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
@pytest.mark.parametrize("is_whole", [True, False])
def test_importing_the_package_loads_nvrtc_unless_it_is_broken(tmp_path, is_whole):
    nvrtc = tmp_path / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
    nvrtc.parent.mkdir(parents=True)
    (tmp_path / "nvidia/__init__.py").touch()
    shutil.copy(_sfc64.__file__ if is_whole else __file__, nvrtc)  # Any shared library will do.
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    maps = subprocess.check_output(
        [sys.executable, "-c", LOADED], cwd=Path(__file__).parents[1], env=env, text=True
    )
    assert (str(nvrtc) in maps) == is_whole
