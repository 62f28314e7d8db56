"""Times a host's own scripts with and without `agrikern run`, start-up included.

    python -m bench.hosts DATA_YAML [CHECKOUT] [--json FILE]

CHECKOUT is a copy of YOLOv5 or YOLOv7. Without it, ultralytics is timed. Training is one epoch.
"""

import json as json_module
import shutil
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer
import yaml

from agrikern.cli.output import JsonPath, print_table, write_json
from tests.hosts.offline import run_offline
from tests.hosts.scripts import Host

SIZE, BATCH = 320, 16
ULTRALYTICS = f"""
import json, sys, time, torch, agrikern
from ultralytics import YOLO
from tests.support import kernels_run
data, photos, fast = sys.argv[1], sys.argv[2], sys.argv[3] == "True"
torch.manual_seed(0)
model, losses, results = YOLO("yolo11n.yaml"), [], dict()
model.add_callback("on_train_batch_end", lambda trainer: losses.append(float(trainer.loss.sum())))
options = dict(imgsz={SIZE}, device="cpu", batch={BATCH}, plots=False, workers=0, verbose=False)
jobs = dict(
    train=lambda: model.train(data=data, epochs=1, amp=False, pretrained=False, **options),
    val=lambda: model.val(data=data, **options),
    detect=lambda: model.predict(photos, **options),
    export=lambda: model.export(format="onnx", imgsz={SIZE}, simplify=False),
)
model = agrikern.accelerate(model) if fast else model
for job, run in jobs.items():
    start = time.perf_counter()
    with kernels_run() as ran:
        run()
    results[job] = time.perf_counter() - start, len(ran), losses[:3] if job == "train" else None
print("results:", json.dumps(results))
"""


def of_ultralytics(folder, data, accelerated):
    printed = run_offline(folder, "-c", ULTRALYTICS, data, folder / "images/val", accelerated)
    return json_module.loads(printed.rpartition("results:")[2].splitlines()[0])


def of_checkout(host, accelerated):
    results, config = {}, None if host.is_v7 else "models/yolov5s.yaml"
    for job in ("train", "val", "detect", "export"):
        start = time.perf_counter()
        _, kernels = host.run(job, accelerated, config=config)
        losses = host.losses("fast" if accelerated else "plain") if job == "train" else None
        results[job] = time.perf_counter() - start, kernels, losses
    return results


def main(
    data: Path, checkout: Annotated[Path | None, typer.Argument()] = None, json: JsonPath = None
):
    with tempfile.TemporaryDirectory(prefix="hosts") as name:
        folder = Path(name)
        for kind in ("images", "labels"):  # the hosts write caches beside the labels
            shutil.copytree(data.parent / kind, folder / kind)
        config = yaml.safe_load(data.read_bytes()) | {
            split: str(folder / "images" / split) for split in ("train", "val")
        }
        (data := folder / "data.yaml").write_text(yaml.safe_dump(config))
        plain, fast = (
            of_checkout(Host(checkout, folder, data, SIZE, BATCH), accelerated)
            if checkout
            else of_ultralytics(folder, data, accelerated)
            for accelerated in (False, True)
        )
    results = [
        {
            "job": job,
            "plain seconds": round(plain[job][0], 1),
            "accelerated seconds": round(fast[job][0], 1),
            "kernels": fast[job][1],
            "plain losses": plain[job][2],
            "accelerated losses": fast[job][2],
        }
        for job in plain
    ]
    print_table(list(results[0]), [list(map(str, row.values())) for row in results])
    write_json(json, results=results)


if __name__ == "__main__":
    typer.run(main)
