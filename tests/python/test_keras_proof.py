"""The proof of a live Keras export, and of a Keras model that takes a run over."""

import re

import numpy as np
import pytest
import torch
from support.command import CURVE
from support.live import Live, around
from support.resuming import assert_only_warm_continues
from support.sampling import sampled

BACKENDS = ("keras3", "jax", "torch")
# Keras 3 traces what these refuse.
UNTRACED = ("tf_keras", "keras2")
EVERY = (*BACKENDS, *UNTRACED)
EXPORTERS = ("keras3", "tf_keras")
REFUSALS = {
    "broken_layer": (UNTRACED, r"first output that differs is that of 'norm' \(LayerNormalization\), after 'a'"),
    "broken_schedule": (EVERY, "does not follow the schedule: at its step 5000"),
    "training_differs": (("tf_keras",), "From an ONNX exporter: the run's step is not the model's"),
    "custom_constraint": (("tf_keras",), "gain.* has a constraint, which the run lacks"),
    "own_compute_loss": (("tf_keras",), "the cause is in the loss"),
    "own_train_step": (EXPORTERS, "Nearest the loss, the gradient of"),
    "changed_after_compile": (("keras3", "jax"), "Something has changed since the model was compiled"),
    "unfrozen_after_compile": (EVERY, "unfrozen after the model was compiled"),
    "no_graph": (UNTRACED, "it needs a batch, as `example`.* graph=False"),
    "option_of_pytorch": (("jax",), "`clip_global_norm` does not apply"),
    "transformed_gradients": (("legacy",), "SGD does not update weights as SGD does"),
}


@pytest.mark.parametrize(
    ("case", "framework"),
    sampled(
        [(case, each) for case, (some, _) in REFUSALS.items() for each in some],
        lambda case: [case[0]],
        lambda case: case[1],
    ),
)
def test_a_model_that_a_run_cannot_follow_is_refused(recorder, case, framework):
    assert re.search(REFUSALS[case][1], message := recorder.call(framework, "keras_proofs.refusal", case=case)), message


@pytest.mark.parametrize("framework", EXPORTERS)
def test_a_train_step_of_its_own_that_does_the_usual(recorder, framework):
    assert_only_warm_continues(*recorder.call(framework, "keras_proofs.usual_train_step"))


@pytest.mark.parametrize("framework", ["keras3", "keras2"])
def test_weight_decay_before_the_first_step(recorder, framework):
    np.testing.assert_allclose(*recorder.call(framework, "keras_proofs.before_the_first_step"), **CURVE)


@pytest.mark.parametrize("framework", sampled([*BACKENDS, "keras2"], lambda case: [case == "jax"], repr))
def test_it_leaves_the_model_alone(recorder, framework):
    exported, untouched = recorder.call(framework, "keras_proofs.leaves_the_model_alone")
    assert exported == untouched


def test_the_callback_exports_its_graph_once(recorder, tmp_path):
    exports, curves = recorder.call("keras3", "keras_proofs.callback_on_an_exported_graph", folder=tmp_path)
    assert exports == 1
    assert_only_warm_continues(*curves)


PORTS = [
    ({}, "resumed"),
    ({"rate": 0.3}, r"that of 'dropout_\d+' \(Dropout\)"),
    ({"momentum": 0.99}, "moving_mean differs by 900%"),
    ({"frozen": True}, "Only in the run does the forward pass change"),
    ({"penalty": 2e-6}, "In the penalties alone"),
    ({"kernel_constraint": "non_neg"}, "has a constraint"),
]


@pytest.mark.parametrize("backend", sampled(BACKENDS, lambda _: [0], repr))
def test_a_model_that_trains_differently_does_not_take_a_run_over(recorder, backend):
    outcomes = recorder.call(backend, "keras_proofs.ports", differences=[settings for settings, _ in PORTS])
    for outcome, (_, expected) in zip(outcomes, PORTS, strict=True):
        assert re.search(expected, outcome), outcome


def two_groups(model):
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.05}]
    return torch.optim.Adam(groups, 0.02, eps=1e-3)


def test_a_second_export_obeys_the_present_rate_and_refuses_another_loss(recorder, tmp_path):
    scheduler = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.7)  # noqa: E731
    Live(around(torch.nn.Tanh, optimizer=two_groups, scheduler=scheduler)).export(path := tmp_path / "run.onnx")
    assert_only_warm_continues(*recorder.call("jax", "keras_proofs.second_export", path=path, change="rate"))
    assert "only its learning rate" in recorder.call("jax", "keras_proofs.second_export", path=path, change="loss")


def test_a_second_export_obeys_another_loss(recorder):
    assert_only_warm_continues(*recorder.call("jax", "keras_proofs.second_export", path=None, change="loss"))
