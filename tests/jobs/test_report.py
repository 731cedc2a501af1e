"""report.html, as real runs write it. The tests of images and texts cover their exhibits and hostile names."""

import math
import re

import numpy as np
import pytest
import torch

import lockstep_export
from report_page import Page

CLASSES = 60


def save_rows(folder, features, targets):
    folder.mkdir(parents=True)
    np.save(folder / "features.npy", np.asarray(features, np.float32))
    np.save(folder / "targets.npy", targets)
    return folder


def exported_scaling(path, width):
    """A model whose output is at first its input."""
    layer = torch.nn.Linear(width, width, bias=False)
    torch.nn.init.eye_(layer.weight)
    lockstep_export.export(layer, torch.ones(2, width), path, check=False)
    return path


def charts_of(page):
    return {chart.all("b")[0].text: chart for chart in page.all("figure", "chart")}


def read_off(chart, line, scale=float):
    """The steps and values of a line, as a reader would take them from the labels of the axes."""

    def axis(kind, attribute, scale):
        ticks = [
            (float(tick[attribute][:-1]), scale(float(tick.text.rstrip("%").replace(",", ""))))
            for tick in chart.all("text", kind)
        ]
        assert 2 <= len(ticks) <= 7
        return np.polynomial.Polynomial.fit(*zip(*ticks, strict=True), 1)

    points = np.array(re.findall(r"[ML]([^ ]+) ([^ML]+)", chart.all("g", line)[0].all("path")[0]["d"]), float)
    assert points.min() >= 0
    assert points.max() <= 100
    return axis("step", "x", float)(points[:, 0]), axis("value", "y", scale)(points[:, 1])


def assert_drawn(chart, line, curve, key, scale=float, factor=1):
    steps, values = read_off(chart, line, scale)
    wanted = [scale(factor * point[key]) for point in curve if point[key] is not None]
    assert steps == pytest.approx([point["step"] for point in curve if point[key] is not None], abs=0.1)
    assert values == pytest.approx(wanted, abs=1e-3 * max(map(abs, wanted)))


@pytest.fixture(scope="module")
def scalar_model(tmp_path_factory):
    return exported_scaling(tmp_path_factory.mktemp("scalar") / "model.pt2", 1)


def test_the_curves_and_scores_are_those_of_the_summary(train, small_model, class_data, tmp_path):
    run = train(tmp_path / "run", model=small_model, data=class_data, validation=0.3, epochs=12, lr=0.01)
    page, summary = Page(run.out / "report.html"), run.summary
    scores = page.all("dl", "scores")[0].terms
    assert scores["Validation accuracy"].startswith(f"{summary['validation_accuracy']:.1%}")
    assert scores["Validation loss"].startswith(f"{summary['validation_loss']:.4g}")
    assert f"from step {summary['best_step']} of {summary['steps']}," in page.text
    assert [note.text for note in page.all("li")] == summary["notes"]

    charts, curves = charts_of(page), summary["curves"]
    assert_drawn(charts["Loss"], "training", curves["training"], "loss")
    assert_drawn(charts["Loss"], "validation", curves["validation"], "loss")
    assert_drawn(charts["Accuracy"], "validation", curves["validation"], "accuracy", factor=100)
    assert_drawn(charts["Learning rate"], "training", curves["training"], "lr")

    shares = [float(row[2].strip("<%")) for row in page.sections["Where the time went"].rows]
    assert shares == pytest.approx(
        [100 * each / sum(summary["seconds"].values()) for each in summary["seconds"].values()], abs=0.1
    )
    assert page.sections["Job"].terms.items() >= {"lr": "0.01", "epochs": "12", "optimizer": "adamw"}.items()


def test_many_classes_after_one_step(train, tmp_path):
    # The first step of a warm-up changes nothing. Of four samples, class 7 loses three to class 2, and 9 loses one.
    labels = np.arange(CLASSES).repeat(4)
    predicted = labels.copy()
    predicted[[28, 29, 30, 36]] = 2
    logits = np.eye(CLASSES)[predicted] * np.linspace(1, 5, len(labels))[:, None]
    data = save_rows(tmp_path / "train", logits, labels)
    validation = save_rows(tmp_path / "validation", logits[:-4], labels[:-4])
    model = exported_scaling(tmp_path / "model.pt2", CLASSES)
    run = train(tmp_path / "run", model=model, data=data, validation=validation, max_steps=1, lr=1e-9)
    page = Page(run.out / "report.html")

    classes = page.sections["Classes"]
    assert "The worst 50 of 60" in classes.text
    assert len(classes.rows) == 50
    assert classes.rows[:2] == [["7", "4", "25.0%", "", "100.0%", "2"], ["9", "4", "75.0%", "", "100.0%", "2"]]
    assert ["2", "4", "100.0%", "", "50.0%", ""] in classes.rows
    assert page.all("dl", "scores")[0].terms["Balanced accuracy"] == f"{58 / 59:.1%}Mean recall of 59 classes"

    probabilities = torch.tensor(logits).softmax(1)[:, 2]
    wanted = [[str(labels[row]), "2", f"{probabilities[row]:.1%}"] for row in (36, 30, 29, 28)]
    assert [row[1:] for row in page.sections["Worst mistakes"].rows] == wanted

    charts = charts_of(page)
    assert_drawn(charts["Accuracy"], "validation", run.summary["curves"]["validation"], "accuracy", factor=100)
    assert [len(chart.all("circle")) for chart in charts.values()] == [2, 1, 1]


def test_a_regression_whose_loss_spans_decades(train, scalar_model, tmp_path):
    features = np.linspace(-1, 1, 20, dtype=np.float32)[:, None]
    data = save_rows(tmp_path / "train", features, 3 * features)
    validation = save_rows(tmp_path / "validation", [[1], [1], [1]], np.float32([[3], [3.5], [2.75]]))
    run = train(tmp_path / "run", model=scalar_model, data=data, validation=validation, epochs=60, lr=0.2)
    page = Page(run.out / "report.html")
    charts = charts_of(page)
    assert list(charts) == ["Loss (log scale)", "Learning rate"]
    assert_drawn(charts["Loss (log scale)"], "training", run.summary["curves"]["training"], "loss", math.log10)
    assert "Classes" not in page.sections
    assert "accuracy" not in page.all("body")[0].text
    _, target, prediction, error = page.sections["Worst mistakes"].rows[0]
    assert float(target) == 3.5
    assert float(error) == pytest.approx(3.5 - float(prediction), abs=1e-3)


def test_a_loss_that_is_not_finite_leaves_a_gap(train, scalar_model, tmp_path):
    # The weight grows from 1, and the square of 1.5e19 times it soon overflows.
    data = save_rows(tmp_path / "train", np.ones((4, 1)), np.full((4, 1), 9, np.float32))
    validation = save_rows(tmp_path / "validation", [[1.5e19]], np.float32([[0]]))
    run = train(tmp_path / "run", model=scalar_model, data=data, validation=validation, epochs=8, lr=0.1)
    curve = run.summary["curves"]["validation"]
    assert curve[0]["loss"] is not None
    assert curve[-1]["loss"] is None
    assert_drawn(charts_of(Page(run.out / "report.html"))["Loss (log scale)"], "validation", curve, "loss", math.log10)


def test_names_stay_text_and_the_home_folder_is_not_shown(train, scalar_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    name = "<img src=x onerror=\"'&amp;{}\x1b\x85\u202eé"
    data = save_rows(tmp_path / "alice" / name, np.ones((20, 1)), np.zeros((20, 1), np.float32))
    run = train(tmp_path / "alice" / "run", model=scalar_model, data=data, max_steps=2)
    page = Page(run.out / "report.html")
    shown = "<img src=x onerror=\"'&amp;{}\\u001b\\u0085\\u202eé"
    assert page.sections["Job"].terms["data"] == f"~/{shown}"
    assert page.all("title")[0].text.endswith(f" on {shown}")
    assert "alice" not in page.text
    assert not page.pictures
