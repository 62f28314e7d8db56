"""Short runs on generated images."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch

import agrikern
from agrikern.detect import recipe, runs
from agrikern.detect.ranks import Ranks
from agrikern.detect.start import starting_model
from agrikern.detect.trainer import Context, Trainer
from agrikern.models import ModelError, storage
from agrikern.models.letterboxing import as_input
from tests.models.pickling import save_as_host
from tests.orchard import write_dataset
from tests.support import ROOT, error, kernels_run, randomized, run_python

TINY = """
nc: 1
anchors: [[10, 10, 18, 18]]
backbone:
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, GhostConv, [32, 3, 2]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, C3, [32]]
head:
  - [[-1], 1, Detect, [nc, anchors]]
"""


@pytest.fixture
def line(data, tmp_path):
    (tmp_path / "tiny.yaml").write_text(TINY)
    return f"train {tmp_path}/tiny.yaml --data {data} --image-size 64 --batch-size 4"


def history(folder):
    with (folder / "results.csv").open() as file:
        return [
            {key: float(x) for key, x in row.items() if key != "seconds"}
            for row in csv.DictReader(file)
        ]


def losses(folder):
    return [row[key] for row in history(folder) for key in ("box_loss", "obj_loss", "cls_loss")]


def test_kernels_and_reference_give_the_same_curve(line, command, tmp_path):
    for backend in ("auto", "reference"):
        with agrikern.use_backend(backend), kernels_run() as ran:
            assert (
                command(f"{line} --epochs 6 --box-loss siou --focal-gamma 1.5 --schedule cosine")[0]
                == 0
            )
        assert bool(ran) == (backend == "auto")
    first, second = tmp_path / "runs/train", tmp_path / "runs/train-2"
    assert losses(first) == pytest.approx(losses(second), rel=1e-3)
    assert {"best.safetensors", "last.safetensors", "results.csv", "curves.png"} <= {
        p.name for p in first.iterdir()
    }


def test_learns_then_validates_and_predicts(command, tmp_path):
    data = write_dataset(tmp_path / "discs", train=256, val=8)
    names = ["=1+1 $x$ [red]:apple:\x1b[2J", "黄色"]
    data.write_text(data.read_text().replace("[red, yellow]", json.dumps(names)))
    (tmp_path / "tiny.yaml").write_text(TINY)
    assert (
        command(
            f"train tiny.yaml --data {data} --image-size 64 --batch-size 64 --epochs 40 "
            "--learning-rate 0.05"
        )[0]
        == 0
    )

    best = "runs/train/best.safetensors"
    code, printed, _ = command(f"val {best} --data {data} --json scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text("utf-8"))
    assert scores["map50"] > 0.5
    assert scores["map50"] == pytest.approx(
        max(history(tmp_path / "runs/train"), key=lambda row: row["fitness"])["map50"], abs=1e-3
    )
    assert [row["name"] for row in scores["classes"]] == names
    assert r"=1+1 $x$ [red]:apple:\x1b[2J" in printed
    assert (code, (tmp_path / "runs/val/precision-recall.png").exists()) == (0, True)

    photos = data.parent / "images/val"
    shutil.copy(photos / "0.jpg", photos / "0.jpeg")
    (photos / "broken.png").write_text("")
    for options in ("", "--tile 80 --image-size 40"):
        code, _, errors = command(
            f"predict {best} {photos} --confidence {scores['confidence']} {options} --json "
            "found.json"
        )
        found = json.loads((tmp_path / "found.json").read_text("utf-8"))
        assert (code, "broken.png" in errors, len(found["failures"])) == (1, True, 1)
        assert len({image["picture"] for image in found["images"]}) == 9
        assert (
            9
            <= sum(found["counts"].values())
            == sum(image["count"] for image in found["images"])
            <= 36
        )
    assert len(list((tmp_path / "runs/predict-2").glob("*.jpg"))) == 9


def test_killed_run_resumes_to_the_same_weights(line, command, tmp_path):
    line += " --epochs 25 --workers 1"
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    with subprocess.Popen(
        [sys.executable, "-m", "agrikern", *line.split(), "--out", killed],
        cwd=ROOT,
        start_new_session=True,
        stdout=subprocess.DEVNULL,
    ) as process:
        while not (killed / "results.csv").exists() and process.poll() is None:
            time.sleep(0.005)
        os.killpg(process.pid, signal.SIGKILL)
    assert 0 < len(storage.read(killed / runs.LAST).training["history"]) < 25
    assert "keeps its settings" in command(f"{line} --out {killed} --resume --seed 1")[2]
    assert command(f"train {killed} --resume")[0] == command(f"{line} --out {whole}")[0] == 0
    assert history(killed) == history(whole)
    tensors = [safetensors.torch.load_file(folder / runs.LAST) for folder in (killed, whole)]
    assert all(torch.equal(x, tensors[1][name]) for name, x in tensors[0].items())


@pytest.mark.parametrize("fatal_write", range(1, 9))
def test_crash_at_any_write_loses_no_whole_epoch(fatal_write, line, command, tmp_path, monkeypatch):
    writes = iter(range(1, 99))
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", lambda _: next(writes) == fatal_write and sys.exit(9))
        assert command(f"{line} --epochs 2")[0] == 9
    assert command(f"{line} --epochs 2 --resume")[0] == 0
    (folder,) = runs.runs_at(tmp_path / "runs/train")
    assert [row["epoch"] for row in history(folder)] == [1, 2]
    assert agrikern.load(folder / runs.BEST).names == {0: "red", 1: "yellow"}


def test_resume_takes_the_run_that_was_saved_last(line, command, tmp_path):
    first = tmp_path / "runs/train"
    command(f"{line} --epochs 1 --seed 1")
    first.rename(second := tmp_path / "runs/train-2")
    command(f"{line} --epochs 1 --seed 2")
    (second / runs.LAST).touch()  # as a copy to another machine may do
    status, printed, _ = command("train --resume")
    assert status == 0
    assert "resuming after epoch 1 in runs/train\n" in printed


def test_runs_without_a_saved_time_go_by_their_files(tmp_path):
    for name, seconds in (("train", 2), ("train-2", 3), ("train-10", 1), ("training", 4)):
        (tmp_path / name).mkdir()
        path = shutil.copy(ROOT / "tests/detect/format-1.safetensors", tmp_path / name / runs.LAST)
        os.utime(path, (seconds, seconds))
    assert [run.name for run in runs.runs_at(tmp_path / "train")] == [
        "train-2",
        "train",
        "train-10",
    ]


def test_results_log_the_rate_with_its_warm_up(line, command, tmp_path):
    command(f"{line} --epochs 2")
    # The epochs end at batches 1 and 3 of a warm-up of 100, and the second is halfway to 1%.
    assert [row["learning_rate"] for row in history(tmp_path / "runs/train")] == pytest.approx(
        [0.01 * 0.01, 0.03 * 0.01 * 0.505]
    )


def test_fused_and_edited_checkpoint_trains_from_its_own_function(line, data, command, tmp_path):
    source = randomized(agrikern.models.create(tmp_path / "tiny.yaml", 2)).eval()
    source.model[0].act = torch.nn.LeakyReLU(0.3)
    source.model[3].m[0].add = False
    source.model[-1].anchors *= 1.5
    path = save_as_host(source.fuse(), tmp_path / "fork.pt")
    settings = recipe.Settings(str(path), str(data), image_size=64, batch_size=8)
    trainer = Trainer(settings, Context(Ranks(torch.device("cpu")), workers=0))
    images = as_input(next(iter(trainer.loader))[0], torch.device("cpu"))
    rows, logits = source(images)
    assert error(trainer.model.eval()(images)[0], rows) < 1e-4
    assert error(trainer.model.train()(images), logits) < 1e-4

    status, printed, _ = command(f"train {path} --data {data} --image-size 64 --epochs 1")
    assert status == 0
    assert "took 100.0% of the parameters" in printed
    for name in (runs.BEST, runs.LAST):
        trained = agrikern.load(tmp_path / "runs/train" / name)
        assert trained.model[0].act.negative_slope == 0.3
        assert not trained.model[3].m[0].add


# A thread of gloo's that lives on into the interpreter's exit can abort the process.
LEAVES_NO_THREAD = """
from pathlib import Path
from agrikern.cli import main
try:
    main()
finally:
    assert not any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))
"""


def test_two_ranks_train_as_one(line, command, tmp_path):
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    (script := tmp_path / "main.py").write_text(LEAVES_NO_THREAD)
    printed = run_python(
        *f"{launcher} {script} {line} --epochs 3 --out {tmp_path}/two".split(),
        PYTHONPATH=str(ROOT),
        GLOO_SOCKET_IFNAME="lo",
    )
    command(f"{line} --epochs 3 --out one")
    assert printed.count("epoch 3 ") == 1
    # Each rank has batch statistics of its own.
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=0.15)


@pytest.mark.parametrize(
    "name", ["yolov5s-obstacle", "yolov5s-leaf", "yolov5s-flower", "yolov7-wheat"]
)
def test_every_parameter_is_in_one_group_and_gets_a_gradient(name):
    model, settings = agrikern.models.create(name), recipe.Settings(name, "")
    groups = {
        group["name"]: group
        for group in recipe.Schedule(model, settings, 10).optimizer.param_groups
    }
    trainable = [p for p in model.parameters() if p.requires_grad]
    assert sorted(id(p) for group in groups.values() for p in group["params"]) == sorted(
        map(id, trainable)
    )
    assert all(p.ndim > 1 for p in groups["decayed"]["params"])
    recipe.make_loss(model, settings)(model(torch.rand(2, 3, 64, 64)), torch.empty(0, 6))[
        0
    ].backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in trainable)


def test_yolov7_starts_without_an_exploding_gradient(data):
    settings = recipe.Settings("yolov7-wheat", str(data), image_size=96, batch_size=4)
    trainer = Trainer(settings, Context(Ranks(torch.device("cpu")), workers=0))
    images, targets = next(iter(trainer.loader))
    trainer.loss(trainer.model(as_input(images, torch.device("cpu"))), targets)[0].backward()
    norm = torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), recipe.MAX_GRADIENT)
    assert norm < 2 * recipe.MAX_GRADIENT


def test_starts_from_a_checkpoint_with_other_classes(tmp_path):
    source = agrikern.models.create("yolov7-tiny", 5)
    storage.write(path := tmp_path / "old.safetensors", storage.Stored(source, None, {}))
    model = starting_model(recipe.Settings(str(path), "", seed=1), ["a", "b"], print).model
    assert torch.equal(model.model[3].conv.weight, source.model[3].conv.weight)
    heads = [m.model[-1].m[1].weight.view(3, m.nc + 5, -1) for m in (model, source)]
    assert torch.equal(heads[0][:, :5], heads[1][:, :5])
    assert not torch.equal(heads[0][:, 5:], heads[1][:, 5:7])


def test_unusable_checkpoints(tmp_path):
    stored, path = (
        storage.Stored(agrikern.models.create("yolov5n"), None, {}),
        tmp_path / "a.safetensors",
    )
    safetensors.torch.save_file({}, path, {"agrikern": '{"version": 3}'})
    with pytest.raises(ModelError, match=r"a\.safetensors: has format version 3"):
        agrikern.load(path)
    storage.write(path, stored)
    for content in (path.read_bytes()[:-9], b"", safetensors.torch.save({"x": torch.ones(1)})):
        path.write_bytes(content)
        with pytest.raises(ModelError, match=r"a\.safetensors: not a whole checkpoint"):
            agrikern.load(path)


def test_format_1_still_loads():
    """The file was written by the first release, and must never be written again."""
    stored = storage.read(ROOT / "tests/detect/format-1.safetensors")
    assert (stored.model.names, stored.model.image_size) == ({0: "red", 1: "yellow"}, 64)
    assert recipe.Settings(**stored.training["settings"]).epochs == 2
    assert stored.model(torch.ones(1, 3, 8, 8))[0].sum().item() == pytest.approx(327.1591, rel=1e-5)
