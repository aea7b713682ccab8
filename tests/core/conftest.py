import pytest


@pytest.fixture
def outcome():
    """Calls a function, and gives its result or the class of its error."""

    def call(function, *args, **kwargs):
        try:
            return function(*args, **kwargs)
        except Exception as error:
            return type(error)

    return call
