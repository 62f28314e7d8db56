from pathlib import Path

from tests.hosts.offline import run_offline
from tests.orchard import write_dataset


def test_accelerate_carries_into_train_val_and_predict(tmp_path):
    script = Path(__file__).with_name("with_ultralytics.py")
    assert "all held" in run_offline(tmp_path, script, write_dataset(tmp_path / "data"))
