"""What `explain` found, as data and as text."""

from collections import Counter
from dataclasses import dataclass, field

CALLED_BY_OTHER_CODE = "no accelerated block fuses it"
MAX_LEFT = 8  # groups of blocks on the one screen


@dataclass(frozen=True)
class Explanation:
    """Keys are the names of `named_modules()`. Printing gives one screen."""

    accelerated: dict[str, str] = field(default_factory=dict)  # the kind
    skipped: dict[str, str] = field(default_factory=dict)  # the reason
    kernels: dict[str, list[str]] = field(default_factory=dict)  # what ran for the example
    programs: dict[str, str] = field(default_factory=dict)  # of each outermost accelerated block
    replay: dict[str, str] = field(default_factory=dict)  # of the same blocks, on a GPU
    classes: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # on what a host's own scripts get wrong
    # Each block's share of the whole that runs in PyTorch, in `measure`
    unfused: dict[str, float] = field(default_factory=dict)
    measure: str = "FLOPs"  # of the example. Without one, "weights".

    @property
    def fused_share(self) -> float:
        return max(1 - sum(self.unfused.values()), 0) if self.accelerated else 0

    def summary(self) -> str:
        counts = Counter(self.accelerated.values()).most_common()
        kinds = ", ".join(f"{n} {kind}" for kind, n in counts) or "none"
        totals = f"{len(self.accelerated)} accelerated ({kinds}), {len(self.skipped)} left alone"
        return "\n".join([totals, *(f"Note: {note}" for note in self.notes)])

    def __str__(self) -> str:
        lines = [f"{self.fused_share:.1%} of the {self.measure} are fused.", self.summary()]
        if left := self._left_to_pytorch():
            lines += ["Left to PyTorch, costliest first:", *left]
        statuses = Counter(self.replay.values()).most_common(MAX_LEFT)
        lines += [f"On a GPU: {text}" + (f" ({n} blocks)" if n > 1 else "") for text, n in statuses]
        return "\n".join(lines)

    def _left_to_pytorch(self) -> list[str]:
        groups: dict[tuple[str, str], list[str]] = {}
        for name, cls in self.classes.items():
            if name in self.unfused or (name in self.skipped and not self._is_part(name)):
                reason = self.skipped.get(name, "no kernel of ours stands for its matmuls or convs")
                groups.setdefault((cls, reason), []).append(name)
        rows = [
            (sum(self.unfused.get(name, 0) for name in names), cls, reason, names)
            for (cls, reason), names in groups.items()
        ]
        rows.sort(key=lambda row: -row[0])
        lines = []
        for share, cls, reason, (first, *others) in rows[:MAX_LEFT]:
            more = f" and {len(others)} more" if others else ""
            lines.append(f"  {share:5.1%}  {cls} ({first or 'the root'}{more}): {reason}")
        if len(rows) > MAX_LEFT:
            lines.append(f"  and {len(rows) - MAX_LEFT} other kinds, which .table() lists")
        return lines

    def _is_part(self, name: str) -> bool:
        return self.skipped[name] == CALLED_BY_OTHER_CODE

    def table(self) -> str:
        """One row for each block."""
        rows = [("module", "class", "runs as")]
        for name, cls in self.classes.items():
            note = self.accelerated.get(name) or f"left alone: {self.skipped[name]}"
            counts = Counter(self.kernels.get(name, ()))
            ran = [kernel if n == 1 else f"{kernel} ×{n}" for kernel, n in counts.items()]
            rows.append((name or "(root)", cls, note + (f"  [{'; '.join(ran)}]" if ran else "")))
        widths = [max(len(row[i]) for row in rows) for i in range(2)]
        return "\n".join(
            f"{name:{widths[0]}}  {cls:{widths[1]}}  {note}" for name, cls, note in rows
        )
