"""Times light backbones from torchvision and timm, accelerated, beside eager on NCHW images.

    python -m bench.backbones [MODEL...] [--batch-size N] [--image-size N] [--json FILE]

A model is torchvision/NAME or timm/NAME. Its weights are random, and nothing is downloaded.
"""

from functools import partial
from typing import Annotated

import torch
import typer

from agrikern.cli.bench import ImageSize, Mode, Seconds, Threads, parse_image_size
from agrikern.cli.measurements import describe_setting, print_measurements, write_measurements
from agrikern.cli.output import JsonPath, check_folders, print_table, with_progress
from agrikern.parity.runs import Setting
from agrikern.timing.bench import Options, measure
from bench.random_models import random_model_case

MODELS = (
    "torchvision/mobilenet_v2",
    "torchvision/mobilenet_v3_small",
    "torchvision/shufflenet_v2_x1_0",
    "torchvision/mnasnet1_0",
    "torchvision/regnet_y_400mf",
    "torchvision/efficientnet_b0",
    "torchvision/resnet18",
    "timm/ghostnet_100",
    "timm/lcnet_100",
    "timm/fasternet_t0",
    "timm/mobilenetv4_conv_small",
    "timm/repghostnet_100",
    "timm/starnet_s1",
)


def backbone(model):
    library, _, name = model.partition("/")
    if library == "timm":
        import timm

        return timm.create_model(name, pretrained=False)
    if library == "torchvision":
        import torchvision

        return torchvision.models.get_model(name, weights=None)
    raise ValueError(f"a model must be torchvision/NAME or timm/NAME, got {model!r}")


def over_eager(result, contender):
    times = result.milliseconds
    return f"{times['eager'] / times[contender]:.2f}×" if contender in times else ""


def main(
    models: Annotated[list[str] | None, typer.Argument(help=f"Default: {' '.join(MODELS)}")] = None,
    mode: Mode = Mode.both,
    image_size: ImageSize = "224",
    batch_size: int = 4,
    threads: Threads = None,
    seconds: Seconds = 1,
    json: JsonPath = None,
):
    check_folders(json)
    if threads:
        torch.set_num_threads(threads)
    shape = (batch_size, 3, *parse_image_size(image_size))
    jobs = [
        (random_model_case(model, partial(backbone, model), shape), Setting(mode=name))
        for model in models or MODELS
        for name in ("inference", "training")
        if mode in (Mode.both, name)
    ]
    results = []
    for case, setting in with_progress(jobs, lambda job: f"{job[0].name}, {job[1].mode}"):
        results.append(measure(case, setting, Options(seconds=seconds)))
        write_measurements(json, results, setting)
    print_measurements(results, describe_setting(Setting()))
    names = ["accelerated", "frozen"]
    rows = [[r.case, r.mode, *(over_eager(r, name) for name in names)] for r in results]
    print_table(["case", "mode", *names], rows, left=2, title="Speed-up over eager")
    raise typer.Exit(0 if all(result.passed for result in results) else 1)


if __name__ == "__main__":
    typer.run(main)
