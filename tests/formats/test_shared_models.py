"""Models that other people made. They are not part of this repository."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).resolve().parents[3] / "shared/models/check.py"
WITHOUT_TENSORFLOW = (
    "import runpy, sys; sys.modules['tensorflow'] = None; del sys.argv[0];"
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


@pytest.mark.skipif(not CHECK.exists(), reason="needs ../shared/models")
@pytest.mark.parametrize(
    "name",
    [
        "cppflow_multi_io",
        "espcn_x3",
        "tfx_snappy_checkpoint",
        pytest.param("basic_pitch", marks=pytest.mark.full),
    ],
)
def test_recorded_results(name):
    command = [sys.executable, "-c", WITHOUT_TENSORFLOW, CHECK, "--runtime", "rillet", name]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
