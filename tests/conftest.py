import os
import tempfile

import pytest


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests")


def pytest_configure(config):
    # Set before collection, so that no test reads or writes the user's own cache of compiled code.
    cache = tempfile.TemporaryDirectory(prefix="rillet-cache-")
    environment = pytest.MonkeyPatch()
    environment.setenv("RILLET_CACHE_DIR", cache.name)
    config.add_cleanup(cache.cleanup)
    config.add_cleanup(environment.undo)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session")
def real_tf():
    """TensorFlow itself, the oracle."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow

    tensorflow.get_logger().setLevel("ERROR")
    return tensorflow
