import pytest


@pytest.fixture(autouse=True)
def _with_threads(_two_threads):
    pass
