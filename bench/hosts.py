"""Times a host's own scripts with and without `agrikern run`, start-up included.

    python -m bench.hosts DATA_YAML [CHECKOUT] [--repeats N] [--image-size N] [--json FILE]

CHECKOUT is a copy of YOLOv5 or YOLOv7. Without it, ultralytics is timed. Training is one epoch.
Each repeat runs both sides, which take turns at going first, and the medians are compared.
"""

import json as json_module
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
import yaml

from agrikern.cli.output import JsonPath, print_table, write_json
from bench.host_scripts import Host
from bench.offline import run_offline

BATCH = 16
ULTRALYTICS = f"""
import json, os, sys, time, torch, agrikern
from ultralytics import YOLO
from agrikern.ops.dispatch import record_choices
data, photos, size, accelerated = sys.argv[1:]
torch.manual_seed(0)
model, losses, results = YOLO("yolo11n.yaml"), [], dict()
model.add_callback("on_train_batch_end", lambda trainer: losses.append(float(trainer.loss.sum())))
options = dict(imgsz=int(size), device="cpu", batch={BATCH}, plots=False, workers=0, verbose=False)
options["project"] = os.getcwd()  # by default, the root of any checkout that it is installed in
jobs = dict(
    train=lambda: model.train(data=data, epochs=1, amp=False, pretrained=False, **options),
    val=lambda: model.val(data=data, **options),
    detect=lambda: model.predict(photos, **options),
    export=lambda: model.export(format="onnx", imgsz=int(size), simplify=False),
)
model = agrikern.accelerate(model) if accelerated == "True" else model
for job, run in jobs.items():
    start = time.perf_counter()
    with record_choices() as choices:
        run()
    results[job] = dict(
        seconds=time.perf_counter() - start,
        kernels=sum(choice.backend != "reference" for choice in choices),
        losses=losses[:3] if job == "train" else None,
    )
print("results:", json.dumps(results))
"""


def of_ultralytics(folder, data, size, accelerated):
    printed = run_offline(folder, "-c", ULTRALYTICS, data, folder / "images/val", size, accelerated)
    return json_module.loads(printed.rpartition("results:")[2].splitlines()[0])


def of_checkout(host, accelerated):
    results = {}
    config = None if host.is_v7 else "models/yolov5s.yaml"
    for job in ("train", "val", "detect", "export"):
        start = time.perf_counter()
        _, kernels = host.run(job, accelerated, config=config)
        losses = host.losses("fast" if accelerated else "plain") if job == "train" else None
        results[job] = {
            "seconds": time.perf_counter() - start,
            "kernels": kernels,
            "losses": losses,
        }
    return results


def in_turns(run, repeats):
    """The plain and the accelerated runs. The very first is plain: the others read its weights."""
    runs = {False: [], True: []}
    for repeat in range(repeats):
        for accelerated in (True, False) if repeat % 2 else (False, True):
            runs[accelerated].append(run(accelerated))
    return runs[False], runs[True]


def summary(job, plain, fast):
    plain_times = [round(run[job]["seconds"], 2) for run in plain]
    fast_times = [round(run[job]["seconds"], 2) for run in fast]
    return {
        "job": job,
        "plain seconds": round(statistics.median(plain_times), 2),
        "accelerated seconds": round(statistics.median(fast_times), 2),
        "speed-up": round(statistics.median(plain_times) / statistics.median(fast_times), 2),
        "plain runs": plain_times,
        "accelerated runs": fast_times,
        "kernels": fast[0][job]["kernels"],
        "plain losses": plain[0][job]["losses"],
        "accelerated losses": fast[0][job]["losses"],
    }


def main(
    data: Path,
    checkout: Annotated[Path | None, typer.Argument()] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each side.")] = 2,
    image_size: Annotated[int, typer.Option(min=32)] = 320,
    json: JsonPath = None,
):
    with tempfile.TemporaryDirectory(prefix="hosts") as name:
        folder = Path(name)
        for kind in ("images", "labels"):  # the hosts write caches beside the labels
            shutil.copytree(data.parent / kind, folder / kind)
        config = yaml.safe_load(data.read_bytes()) | {
            split: str(folder / "images" / split) for split in ("train", "val")
        }
        (data := folder / "data.yaml").write_text(yaml.safe_dump(config))
        if checkout:
            run = partial(of_checkout, Host(checkout.resolve(), folder, data, image_size, BATCH))
        else:
            run = partial(of_ultralytics, folder, data, image_size)
        plain, fast = in_turns(run, repeats)
    results = [summary(job, plain, fast) for job in plain[0]]
    print_table(list(results[0]), [list(map(str, row.values())) for row in results])
    write_json(json, image_size=image_size, results=results)


if __name__ == "__main__":
    typer.run(main)
