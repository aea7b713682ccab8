"""The cache of machine code on disk saves time, and nothing that happens to it costs more than time."""

import shutil

import pytest

from rillet._src.compiler import cache

SCRIPT = """
from rillet._src.compiler import jit
made, machine_code = [], jit.machine_code
jit.machine_code = lambda *arguments: made.append(1) or machine_code(*arguments)
x = np.arange(40 * 37, dtype="float32").reshape(40, 37) / 1000
y = tf.function(lambda x: tf.reduce_sum(tf.tanh(x @ tf.transpose(x) / 99), 0))(x)
np.testing.assert_allclose(y, np.tanh(x @ x.T / 99).sum(0), rtol=1e-5)
print(len(made))
"""


@pytest.fixture
def compilations(run_python, tmp_path):
    """Runs the script in a new process, and gives how many modules it compiled."""
    return lambda: int(run_python(SCRIPT, RILLET_CACHE_DIR=str(tmp_path)))


def test_a_second_process_compiles_nothing(compilations):
    assert compilations() > 0
    assert compilations() == 0


DAMAGE = {
    "emptied": lambda own, other: b"",
    "truncated": lambda own, other: own[: len(own) // 2],
    "one_bit": lambda own, other: own[:200] + bytes([own[200] ^ 1]) + own[201:],
    "swapped": lambda own, other: other,
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_entries_are_replaced(compilations, tmp_path, name):
    count = compilations()
    paths = [*(tmp_path / "code").iterdir()]
    contents = [path.read_bytes() for path in paths]
    for number, path in enumerate(paths):
        path.write_bytes(DAMAGE[name](contents[number], contents[number - 1]))
    assert [compilations(), compilations()] == [count, 0]


def test_a_read_only_cache_is_used(compilations, tmp_path):
    compilations()
    for path in [*(tmp_path / "code").iterdir(), tmp_path / "code"]:
        path.chmod(0o500)
    assert compilations() == 0


def file_in_place_of_folder(folder):
    shutil.rmtree(folder)
    folder.touch()


def folders_in_place_of_entries(folder):
    for path in folder.iterdir():
        path.unlink()
        path.mkdir()


def writable_by_others(folder):
    folder.chmod(0o777)


@pytest.mark.parametrize("spoil", [file_in_place_of_folder, folders_in_place_of_entries, writable_by_others])
def test_an_unusable_cache_is_done_without(compilations, tmp_path, spoil):
    count = compilations()
    spoil(tmp_path / "code")
    before = set(tmp_path.rglob("*"))
    assert compilations() == count
    assert set(tmp_path.rglob("*")) == before


def test_the_cache_stays_within_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("RILLET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 16_000)
    for number in range(100):
        cache.store(f"{number:064x}", bytes(1000))
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "code").iterdir()) <= 16_000
