import pytest

from agrikern.timing import ceilings, clock


@pytest.fixture(autouse=True)
def _made_up_machine(monkeypatch):
    """One call a sample, and ceilings that take no time to measure."""
    monkeypatch.setattr(clock, "SAMPLE_SECONDS", 0)
    monkeypatch.setattr(ceilings, "peak_flops", lambda *_: 1e11)
    monkeypatch.setattr(ceilings, "bandwidth", lambda *_: 1e10)
