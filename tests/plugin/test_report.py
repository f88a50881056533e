"""`inspect --html`, as Chromium shows it."""

import numpy as np
import pytest
import torch
from scenarios import BATCH
from support import browser
from support.command import initializers, inspect, run
from support.torch_runs import Loop, Setup, Stopped, make_data
from torch.optim import lr_scheduler

NAME = "<script>alert(1)<%script><img src=x onerror='a\"'>&amp;\x1b"


def named_badly():
    model = torch.nn.Sequential()
    model.add_module(NAME, torch.nn.Linear(4, 3))
    return model


def two_groups(model):
    return torch.optim.AdamW([{"params": [model[0].weight]}, {"params": [model[0].bias], "lr": 0.005}], 0.02)


SCHEDULES = {
    "one_cycle": {"scheduler": lambda each: lr_scheduler.OneCycleLR(each, [0.02, 0.005], 40)},
    "by_epoch": {"scheduler": lambda each: lr_scheduler.CosineAnnealingLR(each, 10), "epoch": 3},
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_page_in_a_browser(tmp_path, schedule):
    setup = Setup(model=named_badly, optimizer=two_groups, **SCHEDULES[schedule])
    path = Stopped(setup, tmp_path).export(name="<b>.onnx")
    run("inspect", path, "--html", tmp_path / "report.html")
    with browser.page() as page:
        page.goto((tmp_path / "report.html").as_uri())
        assert len(page.requested) == 1 and page.locator("script, img, h1 b").count() == 0
        assert page.title() == "<b>.onnx" and page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.locator("h2:text('Assumptions') + ul li").all_text_contents() == inspect(path)["assumptions"]
        assert page.locator("dd:text('adam(')").count() == 2
        cells = [row.locator("td").all_text_contents() for row in page.locator("tbody tr").all()]
        chart = page.locator("figure").first
        curves = [line.get_attribute("points") for line in chart.locator("polyline").all()]
        marks = [[float(mark.get_attribute(key)) for key in ("cx", "cy")] for mark in chart.locator("circle").all()]

    state = initializers(path)
    names = [f"{NAME}.{weight}{slot}" for weight in ("weight", "bias") for slot in ("", "/m", "/v")]
    assert cells[0][0] == names[0].replace("\x1b", "\\x1b") and cells[1][0] == "m"
    figures = [[np.linalg.norm(state[name]), np.abs(state[name]).max()] for name in names]
    np.testing.assert_allclose([list(map(float, row[3:])) for row in cells], figures, rtol=1e-3)

    # One point for each step, at the rate that PyTorch itself has there.
    points = np.array([[point.split(",") for point in curve.split()] for curve in curves], float)
    loop, rates = Loop(setup), []
    batch = {name: array[:BATCH] for name, array in make_data(setup, loop.model).items()}
    for _ in range(30):
        rates.append([group["lr"] for group in loop.optimizer.param_groups])
        loop.step(batch)
    rates, heights = np.transpose(rates).ravel(), points[:, :30, 1].ravel()
    np.testing.assert_allclose(np.polyval(np.polyfit(rates, heights, 1), rates), heights, atol=0.02)
    assert np.ptp(heights) > 150 and marks == points[:, 7].tolist()


def test_a_file_that_cannot_be_resumed_still_gets_a_page(tmp_path):
    torch.save({"weight": torch.tensor([3, 4, torch.nan])}, tmp_path / "weights.pt")
    run("inspect", tmp_path / "weights.pt", "--html", tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert "cannot be resumed" in html and "1 not finite" in html and "<td>5</td>" in html
    assert (
        "would replace" in run("inspect", tmp_path / "weights.pt", "--html", tmp_path / "weights.pt", status=1).stderr
    )
