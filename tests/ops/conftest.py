import pytest

from tests.support import use_threads


@pytest.fixture(autouse=True)
def _two_threads():
    """For the kernels' own tests. On the others' small maps, a second thread only costs time."""
    with use_threads(2):
        yield
