"""What a parity check finds."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

CAP = 0.1  # a wider allowance would let a wrong kernel pass

Status = Literal["passed", "inconclusive", "failed"]
SEVERITY: dict[Status, int] = {"passed": 0, "inconclusive": 1, "failed": 2}


class Finding(NamedTuple):
    name: str  # of the tensor
    error: float
    allowed: float
    call: str  # such as "call 2, frozen, NCHW"

    @property
    def share(self) -> float:
        """Of the allowance: above 1 is a failure."""
        return math.inf if math.isnan(self.error) else self.error / self.allowed

    @property
    def status(self) -> Status:
        if self.share > 1:
            return "failed"
        return "inconclusive" if self.allowed > CAP else "passed"

    def __str__(self) -> str:
        if self.status == "inconclusive":
            return (
                f"{self.name} is inconclusive: PyTorch's own error would allow "
                f"{self.allowed:.0%}, and the cap is {CAP:.0%} ({self.call})"
            )
        return (
            f"{self.name} is off by {self.error:.2e}, and {self.allowed:.2e} is allowed "
            f"({self.call})"
        )


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]

    @property
    def worst(self) -> Finding:
        return max(self.findings, key=lambda finding: (SEVERITY[finding.status], finding.share))

    @property
    def status(self) -> Status:
        return self.worst.status if self.findings else "passed"

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def cause(self) -> Finding:
        """The first finding that keeps it from passing, or the worst of a check that passed."""
        status = self.status
        if status == "passed":
            return self.worst
        return next(finding for finding in self.findings if finding.status == status)
