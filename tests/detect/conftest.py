import pytest

from tests.orchard import write_dataset


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "discs", train=8, val=4)
