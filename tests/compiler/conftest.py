import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def run_python():
    """Runs a script in a new process, which must end cleanly with nothing on stderr. Gives its stdout."""

    def run(script, **environment):
        source = "import numpy as np\nimport rillet as tf\n" + textwrap.dedent(script)
        command = [sys.executable, "-c", source]
        done = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, timeout=25
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run
