"""The command lines of YOLOv5's and YOLOv7's own scripts."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from bench.offline import run_offline

COUNTED = """

from agrikern.cli import main
from agrikern.ops.dispatch import record_choices
with record_choices() as choices:
    try:
        main()
    except SystemExit as stop:
        assert not stop.code
print("kernels:", sum(choice.backend != "reference" for choice in choices))
"""


@dataclass
class Host:
    checkout: Path
    folder: Path  # takes the results
    data: Path
    size: int = 64
    batch: int = 8
    ota: bool = True  # YOLOv7's default loss

    @property
    def is_v7(self):
        return (self.checkout / "cfg/training").is_dir()

    def write_hyp(self):
        name = "data/hyp.scratch.p5.yaml" if self.is_v7 else "data/hyps/hyp.scratch-low.yaml"
        hyp = yaml.safe_load((self.checkout / name).read_text())
        path = self.folder / "hyp.yaml"
        path.write_text(yaml.safe_dump(hyp | ({"loss_ota": int(self.ota)} if self.is_v7 else {})))
        return path

    def arguments(self, job, name, config=None):
        weights = self.folder / "plain/weights/last.pt"
        shared = ["--img-size", self.size, "--device", "cpu"]
        out = ["--project", self.folder, "--exist-ok", "--name", name]
        if job == "train":
            config = config or (
                "cfg/training/yolov7-tiny.yaml" if self.is_v7 else "models/yolov5n.yaml"
            )
            model = ["--weights", "", "--cfg", self.checkout / config, "--hyp", self.write_hyp()]
            own = ["--cache-images"] if self.is_v7 else ["--cache", "ram", "--noplots"]
            run = [
                "--data",
                self.data,
                "--epochs",
                1,
                "--batch-size",
                self.batch,
                "--workers",
                0,
                "--noautoanchor",
            ]
            return [self.checkout / "train.py", *model, *own, *run, *shared, *out]
        if job == "val":
            script = self.checkout / ("test.py" if self.is_v7 else "val.py")
            return [
                script,
                "--weights",
                weights,
                "--data",
                self.data,
                "--batch-size",
                self.batch,
                *shared,
                *out,
            ]
        if job == "detect":
            source = self.data.parent / "images/val"
            return [
                self.checkout / "detect.py",
                "--weights",
                weights,
                "--source",
                source,
                "--nosave",
                *shared,
                *out,
            ]
        formats = [] if self.is_v7 else ["--include", "torchscript", "onnx"]
        return [self.checkout / "export.py", "--weights", weights, *formats, *shared]

    def run(self, job, accelerated, **options):
        """Returns what the script printed, and how many kernels ran."""
        arguments = self.arguments(job, "fast" if accelerated else "plain", **options)
        if not accelerated:
            return run_offline(self.folder, *arguments), 0
        printed = run_offline(self.folder, "-c", COUNTED, "run", *arguments)
        return printed, int(printed.rpartition("kernels:")[2].split()[0])

    def losses(self, name):
        """The epoch's mean box, objectness and class losses."""
        if self.is_v7:
            return list(map(float, (self.folder / name / "results.txt").read_text().split()[2:5]))
        return list(
            map(
                float,
                (self.folder / name / "results.csv").read_text().splitlines()[1].split(",")[1:4],
            )
        )
