"""What a capture keeps of a module besides its operators, and the ways to a graph and back to the module."""

import numpy as np
import onnx_resume
import onnx_resume.torch
import pytest
import torch
import transformers
from support.aten_cases import hooked, reverse
from support.command import CURVE, run
from support.live import Apply, Live, applying, around
from support.resuming import assert_only_warm_continues, assert_same_weights, in_runtime, in_torch
from support.torch_runs import Setup
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint


class Centering(nn.Module):
    """It changes one buffer in place, and assigns the other."""

    def __init__(self, assigns=True):
        super().__init__()
        self.assigns = assigns
        self.register_buffer("center", torch.zeros(8))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, h):
        if self.training:
            self.center.lerp_(h.detach().mean(0), 0.3)
        if self.training and self.assigns:
            self.scale = 0.9 * self.scale + 0.1 * h.detach().std()
        return ((h - self.center) / self.scale).tanh()


def in_chunks(h):
    return torch.cat([h[start : start + 4].tanh() for start in range(0, len(h), 4)])


SETUPS = {
    "buffers that move": around(Centering),
    "spectral normalization": around(lambda: parametrizations.spectral_norm(nn.Linear(8, 8))),
    "a cumulative batch normalization": around(lambda: nn.BatchNorm1d(8, momentum=None)),
    "a function's own backward": applying(lambda h: reverse(h, 0.5).tanh()),
    "a hook on an activation": applying(lambda h: hooked(h[:, :6]).repeat(1, 2)[:, :8] if h.requires_grad else h),
    "a hook on a weight": Setup(prepare=lambda model: model[0].weight.register_hook(torch.neg)),
    "a value in Python": applying(lambda h: h / h.detach().norm().item()),
    "a value that is printed": applying(lambda h: (f"{h.mean().item():.2f} {h.std()}", h.tanh())[1]),
    "a reentrant checkpoint": applying(lambda h: checkpoint(torch.tanh, h, use_reentrant=True)),
    "a loop over chunks": applying(in_chunks),
}


@pytest.mark.parametrize("name", SETUPS)
def test_it_trains_and_serves_as_the_module_does(name):
    live = Live(SETUPS[name])
    exported = live.assert_continues()
    assert exported.description["shapes"]["x"][0] < 0
    trainer, resumed = exported.trainer(), exported.to_torch()
    np.testing.assert_allclose(
        in_torch(exported, resumed, live.data), in_runtime(exported, live.data, trainer), **CURVE
    )
    assert_same_weights(trainer.to_run(), live.model)
    (served,) = trainer.to_run().predict(live.example[0])
    np.testing.assert_allclose(served, live.model.eval()(live.example[0]).detach(), rtol=1e-3, atol=1e-4)


def test_stochastic_depth_is_off_in_inference():
    class DropPath(nn.Module):
        def forward(self, h):
            return h * h.new_empty(len(h), 1).bernoulli_(0.5) / 0.5 if self.training else h

    live = Live(around(DropPath))
    exported = live.export()
    np.testing.assert_allclose(
        exported.predict(live.example[0])[0], live.model.eval()(live.example[0]).detach(), atol=1e-6
    )
    assert in_runtime(exported, live.data) != in_runtime(exported.updated({"dropout/seed": 1}), live.data)


def test_a_branch_on_a_size_is_checked_in_training_alone():
    live = Live(applying(lambda h: h.tanh() if len(h) > 1 else h))
    exported, row = live.export(), {name: array[:1] for name, array in live.data.items()}
    with pytest.raises(onnx_resume.Error, match=r"a different branch than the example did, at test_capture.py:\d+"):
        exported.trainer().step(row)
    assert exported.predict(row["x"])[0].shape == (1, 3)


def test_an_example_of_one_row_serves_any_number():
    live = Live(around(lambda: nn.Sequential(nn.Unflatten(1, (1, 8)), nn.Conv1d(1, 1, 3, padding=1), nn.Flatten())))
    exported = live.assert_continues(example=tuple(each[:1] for each in live.example))
    assert np.isfinite(exported.trainer().step({name: array[:1] for name, array in live.data.items()}))


def test_a_capture_leaves_no_trace():
    seen = []
    live = Live(applying(lambda h: (seen.append(h), h.tanh())[1]))
    seen.clear()
    before = len, range
    onnx_resume.torch.trace(live.model, example=live.example, loss="mse")
    assert not seen and (len, range) == before


def test_a_trained_weight_that_forward_changes_is_refused():
    class Constrained(nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight.data.clamp(-0.2, 0.2)
            return super().forward(x)

    with pytest.raises(onnx_resume.Error, match=r"changes 1\.weight, which the optimizer trains"):
        Live(around(lambda: Constrained(8, 8))).export()


def test_a_loop_over_what_a_batch_selects_is_refused():
    with pytest.raises(onnx_resume.UnsupportedError, match="number of results depends on the batch's values"):
        Live(applying(lambda h: sum((h * at for at in (h[0] > 0).nonzero()), h))).export()


def test_a_parameter_of_integers_under_sgd(tmp_path):
    class Shuffle(nn.Module):
        def __init__(self):
            super().__init__()
            self.order = nn.Parameter(torch.randperm(8), requires_grad=False)

        def forward(self, h):
            return h[:, self.order].tanh()

    live = Live(around(Shuffle, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1)))
    torch.save(live.loop.state(), path := tmp_path / "checkpoint.pt")
    exported = onnx_resume.export(path, model=live.model, example=live.example, loss="mse", plain_loop=True)
    np.testing.assert_allclose(in_runtime(exported, live.data), live.loop.train(live.data), **CURVE)


TEXT = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
FAMILIES = {
    "mixtral": (
        transformers.AutoModelForCausalLM,
        TEXT | {"num_key_value_heads": 1, "num_local_experts": 8, "output_router_logits": True, "pad_token_id": 0},
    ),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_with_keywords_goes_on_at_other_lengths_and_returns(family):
    def built(seed):
        torch.manual_seed(seed)
        kind, settings = FAMILIES[family]
        return kind.from_config(transformers.AutoConfig.for_model(family, **settings)).train()

    def train(model, optimizer, batches):
        losses = []
        for batch in batches:
            optimizer.zero_grad()
            (loss := model(**batch).loss).backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    model = built(0)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
    # The last leaves experts without a token.
    ids = [torch.randint(1, 20, shape) for shape in [(4, 6)] * 3 + [(3, 9), (5, 4), (2, 7), (1, 2)]]
    batches = [{"labels": each.flip(1), "input_ids": each} for each in ids]
    train(model, optimizer, batches[:3])
    warm, cold = (
        onnx_resume.export(model, optimizer=optimizer, example=batches[0], fresh_optimizer=fresh, prove=not fresh)
        for fresh in (False, True)
    )
    assert warm.targets == ["labels"] * (family == "mixtral")
    expected = train(model, optimizer, batches[3:])
    assert_only_warm_continues(
        *([each.step(batch) for batch in batches[3:]] for each in (warm.trainer(), cold.trainer())), expected
    )
    resumed = warm.to_torch(built(1))
    np.testing.assert_allclose(train(resumed.model, resumed.optimizer, batches[3:]), expected, **CURVE)


def test_a_module_that_was_exported_through_a_function_returns():
    def forward(module, x):
        return 2 * module(x)

    live = Live(around(lambda: Apply(torch.tanh)))
    exported = live.export(forward=forward)
    assert exported.to_torch(live.loop.setup.model()).model[0].weight.equal(live.model[0].weight)
    assert exported.to_torch(live.loop.setup.model(), forward=forward)
    with pytest.raises(onnx_resume.Error, match="does not train as the run does"):
        exported.to_torch(applying(torch.sigmoid).model(), forward=forward)
    with pytest.raises(onnx_resume.Error, match="its output differs"):
        exported.to_torch(around(nn.Sigmoid).model())


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.last = nn.BatchNorm1d(8), Centering(assigns=False)
        self.register_buffer("offset", torch.arange(8.0).flip(0) / 8, persistent=False)

    def forward(self, h):
        with torch.no_grad():
            gate = h.sigmoid()
        first, second = (self.norm(h) * gate + self.offset).clamp(max=torch.inf).chunk(2, 1)
        h = torch.cat([second, first.detach() * first], 1).view(h.shape[0] * 2, 4).view(-1, 8)
        return self.last(h) if h.shape[0] % 2 == 0 else h


@pytest.fixture
def stopped(tmp_path):
    live = Live(around(Gated))
    torch.save(live.loop.state(), tmp_path / "checkpoint.pt")
    return live, tmp_path / "checkpoint.pt"


def saved_program(module, x, path):
    torch.export.save(torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)), path)
    return path


def assert_goes_on(live, export):
    curves = []
    for exported in (export(), export(fresh_optimizer=True)):
        renamed = dict(zip(exported.inputs + exported.targets, live.data.values(), strict=True))
        curves.append(in_runtime(exported, renamed))
    assert_only_warm_continues(*curves, live.loop.train(live.data))


def test_a_checkpoint_with_a_new_module(stopped):
    live, path = stopped
    options = {"model": live.loop.setup.model(), "example": live.example, "loss": nn.MSELoss(), "plain_loop": True}
    assert "each gradient" in onnx_resume.export(path, **options).proved[0]
    assert_goes_on(live, lambda **more: onnx_resume.export(path, **options, **more))


def test_a_checkpoint_with_a_saved_program(stopped, tmp_path):
    live, path = stopped
    graph = saved_program(live.loop.setup.model(), live.example[0], tmp_path / "model.pt2")
    arguments = ("export", path, "--graph", graph, "--loss", "mse", "-o", tmp_path / "run.onnx")
    assert "assign a new tensor to a buffer" in run(*arguments, status=1, plain_loop=False).stderr
    run(*arguments, "--plain-loop")
    exported = onnx_resume.load(tmp_path / "run.onnx")
    with pytest.raises(onnx_resume.Error, match=r"for batches with .* % 2\) == 0"):
        exported.trainer().step({"input": live.data["x"][:3], "y": live.data["y"][:3]})
    assert_goes_on(live, lambda **more: onnx_resume.export(path, graph=graph, loss="mse", plain_loop=True, **more))


def test_a_saved_program_that_cannot_serve_is_refused(stopped, tmp_path):
    live, path = stopped
    graph = saved_program(live.loop.setup.model().eval(), live.example[0], tmp_path / "model.pt2")
    for cause, file in ("in eval mode", graph), ("lacks models/model.json", path):
        with pytest.raises(onnx_resume.InvalidError, match=cause):
            onnx_resume.export(path, graph=file, loss="mse", plain_loop=True)
    whole = saved_program(live.loop.setup.model(), live.example[0], graph).read_bytes()
    for end in range(100, len(whole), len(whole) // 7):
        graph.write_bytes(whole[:end])
        with pytest.raises(onnx_resume.CorruptError):
            onnx_resume.export(path, graph=graph, loss="mse", plain_loop=True)
