"""`inspect --html`, as Chromium shows it."""

import itertools
import re

import numpy as np
import onnx_resume
import pytest
import torch
import transformers.optimization
from scenarios import BATCH
from support import browser
from support.command import ROOT, initializers, inspect, run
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
        marks = [
            [float(mark.get_attribute(key).rstrip("%")) for key in ("cx", "cy")]
            for mark in chart.locator("circle").all()
        ]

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


def test_without_a_readable_optimizer_the_step_is_unknown(tmp_path):
    model, path = torch.nn.Linear(2, 1), tmp_path / "checkpoint.pt"
    optimizer = torch.optim.LBFGS(model.parameters())
    optimizer.step(lambda: (loss := model(torch.ones(2)).square().sum(), loss.backward())[0])
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    assert re.search(r"^step +unknown\noptimizer +unknown: .*LBFGS", run("inspect", path).stdout, re.MULTILINE)
    described = inspect(path)
    assert described["step"] is None and "LBFGS" in described["optimizer_obstacle"]
    run("inspect", path, "--html", tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert "<dt>step</dt><dd>unknown</dd>" in html and "<td>unknown</td>" in html and "not trained" not in html


def page_of(folder, scheduler=None, *, step=10, rates=(0.1,), **options):
    """The report of a run whose scheduler has been stepped that far."""
    model = torch.nn.ParameterDict({f"encoder_layer_{i}_attention_output_dense": torch.ones(768) for i in range(40)})
    weights = list(model.values())
    groups = [{"params": weights[i :: len(rates)], "lr": rate} for i, rate in enumerate(rates)]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    made = scheduler and scheduler(optimizer)
    sum(weights).sum().backward()
    optimizer.step()
    if isinstance(made, lr_scheduler.CyclicLR):
        made.last_epoch = step - 1
    while made and made.last_epoch < step:
        made.step(*[1.0] * isinstance(made, lr_scheduler.ReduceLROnPlateau))
    path = folder / "run.onnx"
    onnx_resume.export(
        model, path, optimizer=optimizer, scheduler=made, step=step, graph=False, plain_loop=True, **options
    )
    run("inspect", path, "--html", folder / "report.html")
    return folder / "report.html"


def lines_of(page, figure=0):
    """Each is an array of points: x in percent, and y downwards."""
    chart = page.read_text().split("<figure>")[1 + figure]
    curves = re.findall(r'points="(.*?)"', chart)
    return [np.array([point.split(",") for point in curve.split()], float) for curve in curves]


@pytest.mark.parametrize("period", [200, 1000, 2857])
def test_short_cycles_fill_their_band_and_get_a_close_up(tmp_path, period):
    """Half a million steps are drawn in 700 columns, and 2857 steps are two of those."""
    cyclic = {"step_size_up": period // 2, "cycle_momentum": False}
    page = page_of(tmp_path, lambda each: lr_scheduler.CyclicLR(each, 0.01, 0.1, **cyclic), step=500_000)
    ((x, y),) = (line.T for line in lines_of(page))
    for start in range(100):
        heights = y[(x >= start) & (x <= start + 1)]
        np.testing.assert_allclose([heights.min(), heights.max()], [y.min(), y.max()], atol=2)
    close = lines_of(page, 1)[0][:, 1]
    assert 4 <= np.count_nonzero(np.diff(close > close.mean())) <= 30


def test_a_past_that_is_not_recorded_is_not_drawn(tmp_path):
    def drawn_from(page):
        return lines_of(page)[0][0, 0] / float(re.search(r'<circle[^>]* cx="(.*?)%"', page.read_text())[1])

    plateau = page_of(tmp_path, lambda each: lr_scheduler.ReduceLROnPlateau(each, patience=2))
    assert drawn_from(plateau) == 1 and "ReduceLROnPlateau lowers" in plateau.read_text()
    assert drawn_from(page_of(tmp_path, lambda each: lr_scheduler.MultiplicativeLR(each, lambda _: 0.9))) == 1
    cosine = page_of(tmp_path, lambda each: lr_scheduler.CosineAnnealingLR(each, 50))
    assert drawn_from(cosine) == 0 and "not recorded" not in cosine.read_text()
    run("export", tmp_path / "run.onnx", "--learning-rate", 0.01, "-o", tmp_path / "run.onnx")
    run("inspect", tmp_path / "run.onnx", "--html", cosine)
    assert drawn_from(cosine) == 1 and "CosineAnnealingLR(T_max=50, eta_min=0) times" in cosine.read_text()


@pytest.mark.parametrize("width", [390, 1200])
def test_the_page_is_legible_in_a_browser(tmp_path, width):
    rates = [0.1 * 0.9**i for i in range(20)]
    path = page_of(tmp_path, lambda each: lr_scheduler.CosineAnnealingLR(each, 3_000_000), rates=rates)
    with browser.page() as page:
        page.set_viewport_size({"width": width, "height": 700})
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        labels = [each.bounding_box() for each in page.locator("svg text").all()]
        assert all(box["height"] >= 11 and 0 <= box["x"] <= width - box["width"] for box in labels)
        lowest = [box for box in labels if box["y"] == sorted(each["y"] for each in labels)[-2]]
        assert len(lowest) > 2 and all(a["x"] + a["width"] < b["x"] for a, b in itertools.pairwise(lowest))
        colors = page.locator("polyline").evaluate_all("all => all.map(each => getComputedStyle(each).stroke)")
        assert len(set(colors)) == len(rates)
        assert page.locator(".weight td").first.bounding_box()["height"] < 50
        page.locator("tbody tr").last.scroll_into_view_if_needed()
        assert page.locator("thead").bounding_box()["y"] == pytest.approx(0, abs=1)


class Halving(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, every):
        self.every = every
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * 0.5 ** (self.last_epoch // self.every) for rate in self.base_lrs]


@pytest.mark.parametrize(
    "call",
    [
        "StepLR(step_size=4, gamma=0.5)",
        "MultiStepLR(milestones=[3, 30], gamma=0.1)",
        "CosineAnnealingWarmRestarts(T_0=5, T_mult=2, eta_min=0.001)",
        'CyclicLR(base_lr=0.01, max_lr=0.1, step_size_up=4, step_size_down=6, mode="triangular2", gamma=1, '
        "cycle_momentum=True)",
        "OneCycleLR(max_lr=0.5, total_steps=40, pct_start=0.25, div_factor=10, final_div_factor=100, "
        'three_phase=False, anneal_strategy="cos", cycle_momentum=True, base_momentum=0.85, max_momentum=0.95)',
        'ReduceLROnPlateau(mode="min", factor=0.5, patience=2, threshold=0.0001, threshold_mode="rel", cooldown=0, '
        "min_lr=0)",
        "get_cosine_schedule_with_warmup(num_warmup_steps=2, num_training_steps=40, num_cycles=0.5)",
        "Halving(every=4)",
    ],
)
def test_a_schedule_is_described_by_the_call_that_made_it(tmp_path, call):
    names = vars(lr_scheduler) | vars(transformers.optimization) | {"Halving": Halving}
    page_of(tmp_path, lambda each: eval(call.replace("(", "(optimizer, ", 1), names | {"optimizer": each}))
    assert inspect(tmp_path / "run.onnx")["optimizers"][0]["groups"][0]["learning_rate"]["source_schedule"] == call
    assert call in run("inspect", tmp_path / "run.onnx").stdout


def test_a_released_file_names_its_schedule_too():
    assert re.search(r"schedule +\w+LR\(", run("inspect", ROOT / "tests/data/format_1_torch.onnx").stdout)


@pytest.mark.parametrize(
    ("checkpoint", "call"),
    [
        ("recorded/legacy-adagrad-shared-polynomial/checkpoint.h5", "PolynomialDecay(initial_learning_rate="),
        ("libraries/timm/last.pth.tar", "CosineLRScheduler("),
        ("libraries/mmengine/epoch.pth", "LinearLR("),
        ("libraries/deepspeed-stage2/checkpoint", "Warmup"),
    ],
)
def test_other_libraries_name_their_schedules(checkpoint, call):
    assert re.search(rf"schedule +{re.escape(call)}", run("inspect", ROOT / "tests/data" / checkpoint).stdout)
