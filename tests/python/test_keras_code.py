"""Keras models that hold code leave each backend, and a run from elsewhere enters each with no model."""

import itertools

import numpy as np
import pytest
from support.resuming import assert_only_warm_continues, leave_small_cnn
from support.sampling import sampled

BACKENDS = ("keras3", "jax", "torch")
CASES = ("branch_on_training", "custom_gradient", "loss_and_regularizer", "subclassed", "constraint", "lora")


@pytest.mark.parametrize(
    ("case", "framework"), sampled(itertools.product(CASES, BACKENDS), lambda case: [case[0]], lambda case: case[1])
)
def test_code_is_traced_as_it_trains(recorder, case, framework):
    assert_only_warm_continues(*recorder.call(framework, "keras_code.traced", case=case))


@pytest.mark.parametrize("framework", BACKENDS)
def test_dropout_in_code_draws_only_in_training(recorder, framework):
    losses, predicted = recorder.call(framework, "keras_code.dropout_in_code")
    assert len(set(losses)) > 5 and abs(np.mean(losses) - 1) < 0.02
    np.testing.assert_allclose(predicted, 1, rtol=1e-6)


@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize("kind", ["sample", "class"])
def test_weights_of_samples_and_classes(recorder, tmp_path, kind, is_live):
    framework = "jax" if is_live else "keras3"
    assert_only_warm_continues(
        *recorder.call(framework, "keras_code.weighted", kind=kind, is_live=is_live, folder=tmp_path)
    )


@pytest.mark.parametrize("framework", BACKENDS)
def test_a_pytorch_run_goes_on_with_no_model_given(recorder, tmp_path, framework):
    expected = leave_small_cnn(tmp_path)
    assert_only_warm_continues(*recorder.call(framework, "keras_code.from_graph", folder=tmp_path), expected)


@pytest.mark.parametrize(
    ("case", "framework"),
    sampled(
        itertools.product(("flips", "colours", "warps", "recurrent dropout"), BACKENDS),
        lambda case: [case[0]],
        lambda case: case[1],
    ),
)
def test_random_layers_go_on_from_a_file(recorder, tmp_path, case, framework):
    is_from_config, proved, saved, quiet = recorder.call(framework, "keras_code.augmented", case=case, folder=tmp_path)
    assert is_from_config
    assert_only_warm_continues(saved, quiet, proved)
