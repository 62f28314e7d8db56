"""From Python calls that train to the table that compares."""

import csv
import json

import pytest
import torch
import yaml

import agrikern
from agrikern.detect import recipe, runs, train, validate
from agrikern.detect.cost import cost_of
from agrikern.detect.dataset import Dataset
from agrikern.detect.validation import evaluate, scoring_predictor
from agrikern.models import storage
from agrikern.ops.box_loss.reference import box_loss
from tests.detect.test_training import TINY, history, losses
from tests.support import randomized


@pytest.fixture
def short(data, tmp_path):
    (tmp_path / "tiny.yaml").write_text(TINY)
    options = {"epochs": 2, "image_size": 64, "batch_size": 4, "say": lambda _: None}
    return lambda name, model=tmp_path / "tiny.yaml", **settings: train(
        model, data, out=tmp_path / name, **options | settings
    )


def test_runs_give_one_table(short, data, command, tmp_path):
    run = short("=tiny")
    short("ghost", "yolov5n+ghost", epochs=1)
    settings = yaml.safe_load((tmp_path / "ghost/settings.yaml").read_text())
    assert (settings["model"], settings["epochs"]) == ("yolov5n+ghost", 1)
    assert all(row["val_box_loss"] > 0 for row in history(run.folder))

    (tmp_path / "broken.pt").touch()
    line = f"val =tiny broken.pt ghost/last.safetensors --data {data} --json a.json --csv a.csv"
    code, printed, errors = command(line)
    assert (code, "broken.pt" in errors) == (1, True)
    models = json.loads((tmp_path / "a.json").read_text())["models"]
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [row.pop("model") for row in rows] == ["'=tiny", "ghost/last.safetensors"]
    for row, model in zip(rows, models, strict=True):
        assert {key: float(x) for key, x in row.items()} == pytest.approx(
            {key: model[key] for key in row}, rel=1e-5
        )
        assert f"{model['parameters']:,}" in printed
    assert len(list(tmp_path.glob("runs/val/*/confusion-matrix.png"))) == 2
    assert validate(run.folder, data).scores.mean.ap50 == models[0]["map50"]
    assert "has no best.safetensors" in command(f"val discs --data {data}")[2]


def test_cost_is_that_of_the_study():
    cost = cost_of(agrikern.models.create("yolov5s-obstacle"), 640)
    assert cost == pytest.approx((4_047_795, 8.5, 7.8), abs=0.05)


def test_validation_loss_places_the_labels_in_the_padded_batch(data, tmp_path):
    (tmp_path / "tiny.yaml").write_text(TINY)
    model = randomized(agrikern.models.create(tmp_path / "tiny.yaml", 2)).eval()
    loss = recipe.make_loss(model, recipe.Settings("", ""))
    sample = Dataset.read(data).split("val").samples[0]
    predictor = scoring_predictor(model, [sample], image_size=64)
    terms = evaluate(predictor, [sample], ["a", "b"], loss=loss).losses

    image = torch.nn.functional.pad(sample.photo(64), (4, 4, 4, 4), value=114)  # 64×48 in 72×56
    targets = torch.tensor(
        [
            [0, c, (32 * (x1 + x2) + 4) / 72, (24 * (y1 + y2) + 4) / 56, *size]
            for c, x1, y1, x2, y2 in sample.boxes.tolist()
            for size in [(64 * (x2 - x1) / 72, 48 * (y2 - y1) / 56)]
        ]
    )
    assert terms == pytest.approx(loss(model(image[None] / 255)[1], targets)[1].tolist(), rel=1e-4)


def my_siou(boxes, truths):
    return box_loss(boxes, truths, "siou")


def test_box_loss_may_be_a_function_which_resuming_needs_again(short, command):
    own = short("own", box_loss=my_siou).folder
    assert losses(own) == pytest.approx(losses(short("siou", box_loss="siou").folder), rel=1e-4)
    assert losses(own) != pytest.approx(losses(short("ciou").folder), rel=1e-3)
    assert "Pass that function again" in command("train own --resume")[2]
    assert len(train(own, resume=True, box_loss=my_siou).history) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"box_loss": lambda a, b: my_siou(a, b).mean()}, "one loss a box"),
        ({"box_loss": lambda a, b: my_siou(a, b).detach()}, "differentiable"),
        ({"epochs": 0}, "epochs must be"),
        ({"schedule": "cos"}, "schedule must be"),
        ({"lr": 0.1}, "no setting 'lr'"),
    ],
)
def test_wrong_settings_are_refused(settings, message, short):
    with pytest.raises((ValueError, TypeError), match=message):
        short("run", **settings)


def test_a_run_without_validation_losses_resumes(short):
    folder = short("old").folder
    stored = storage.read(folder / runs.LAST)
    first = stored.training["history"][0]
    stored.training["history"] = [{k: x for k, x in first.items() if not k.startswith("val_")}]
    storage.write(folder / runs.LAST, stored)
    train(folder, resume=True)
    rows = csv.DictReader((folder / "results.csv").read_text().splitlines())
    assert [bool(row["val_obj_loss"]) for row in rows] == [False, True]
