"""Leaving JAX with no recipe, and entering it with no model."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support.command import CURVE, ROOT
from support.resuming import assert_only_warm_continues, leave_small_cnn


def _cases(module, table):
    """Read from the source, since JAX stays out of this process."""
    text = (ROOT / f"tests/support/{module}.py").read_text().split(f"{table} = {{")[1].split("\n}")[0]
    return re.findall(r'^    "(.+?)":', text, re.MULTILINE)


@pytest.mark.parametrize("name", _cases("jax_functions", "FUNCTIONS"))
def test_a_function_has_the_loss_and_the_gradient_that_jax_gives(recorder, name):
    own, *translated = recorder.call("jax", "jax_functions.step_of", name=name)
    assert np.any(own[1:])
    np.testing.assert_allclose(translated, [own, own], rtol=1e-4, atol=2e-6)


def _assert_continues(curves):
    for warm in curves["warm"]:
        assert_only_warm_continues(warm, curves["cold"], curves["own"])


@pytest.mark.parametrize("name", _cases("jax_jobs", "TRANSFORMATIONS"))
def test_any_transformation_goes_on(recorder, name):
    _assert_continues(curves := recorder.call("jax", "jax_jobs.transformation", name=name))
    if name in ("adamw", "lambda schedule"):
        assert curves["rules"] == ["adam"]


@pytest.mark.parametrize("source", ["equinox", "train_state", "nnx_optimizer"])
def test_each_library_is_a_source(recorder, source):
    _assert_continues(recorder.call("jax", f"jax_jobs.{source}"))


def test_dropout_draws_anew_at_its_rate_and_not_in_a_prediction(recorder):
    in_runtime, in_jax, error = recorder.call("jax", "jax_jobs.dropout")
    assert len(set(in_runtime)) > 5 and abs(np.mean(in_runtime) - 0.75) < 0.01 and error < 1e-5
    np.testing.assert_allclose(in_jax, in_runtime, **CURVE)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("while_loop", "while"),
        ("Python's if", "It must work under jax.jit"),
        ("no scalar", "Return one float"),
        ("noise in the update", "random"),
        ("no example", "`objective` and `example`"),
    ],
)
def test_a_refusal_names_the_cause_and_no_flag(recorder, case, cause):
    message = recorder.call("jax", "jax_jobs.refusal", case=case)
    assert cause in message and not re.search(r" --[a-z]", message), message


SHARDED = """
import json, sys, jax, numpy as np, onnx_resume
from jax.sharding import Mesh, NamedSharding, PartitionSpec

resumed, data = onnx_resume.load(sys.argv[1]).to_jax(), np.load(sys.argv[2])
mesh = Mesh(np.array(jax.devices()), ("batch",))
state, step, losses = jax.device_put(resumed.state, NamedSharding(mesh, PartitionSpec())), jax.jit(resumed.step), []
for batch in zip(data["x"], data["y"]):
    state, loss = step(state, *jax.device_put(batch, NamedSharding(mesh, PartitionSpec("batch"))))
    losses.append(float(loss))
assert len(loss.devices()) == 4
print(json.dumps(losses))
"""


def test_a_pytorch_run_goes_on_sharded_over_four_devices(tmp_path):
    expected, environment = leave_small_cnn(tmp_path), os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    commands = ([sys.executable, "-c", SHARDED, name, "data.npz"] for name in ("warm.onnx", "cold.onnx"))
    curves = [json.loads(subprocess.check_output(each, cwd=tmp_path, env=environment)) for each in commands]
    assert_only_warm_continues(*curves, expected)
