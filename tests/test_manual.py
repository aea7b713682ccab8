"""The examples, and the code in the README and the docs, run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()
]


def run(script, folder):
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_convnet_learns(tmp_path):
    output = run(ROOT / "examples" / "train_convnet.py", tmp_path)
    assert float(re.findall(r"([\d.]+)%", output)[-1]) > 95
    assert "and 0 returns to Python" in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, real_tf):
    model = real_tf.Module()
    model.serve = real_tf.function(lambda x: {"y": x + 1}, input_signature=[real_tf.TensorSpec([None, 4])])
    real_tf.saved_model.save(model, tmp_path / "my_model", signatures=model.serve)
    graph = model.serve.get_concrete_function().graph.as_graph_def()
    (tmp_path / "frozen.pb").write_bytes(graph.SerializeToString())
    (tmp_path / "page.py").write_text("\n".join(PYTHON_BLOCK.findall(page.read_text())))
    run(tmp_path / "page.py", tmp_path)
