"""Whatever `convert` calls exact takes a weight to the same place in the real source and the real target."""

import json
import subprocess

import numpy as np
import pytest
from support.command import ROOT, run
from support.sampling import sampled
from support.stock import optax_trajectory, torch_trajectory

DIALECTS = ["keras3", "keras2", "keras2-legacy", "torch", "optax"]
RANDOM = np.random.default_rng(0)
START, GRADIENTS = RANDOM.normal(size=(3, 4)).tolist(), (RANDOM.normal(size=(14, 3, 4)) * 0.5).tolist()


def call(name, **kwargs):
    return {"name": name, "kwargs": kwargs}


def in_torch(name, scheduler=None, **kwargs):
    chain = [call(f"torch.optim.{name}", lr=0.05, **kwargs)]
    if scheduler:
        chain.append(call(f"torch.optim.lr_scheduler.{scheduler[0]}", **scheduler[1]))
    return "torch", {"dialect": "torch", "chain": chain}


def in_optax(name, learning_rate=0.05, **kwargs):
    return "optax", {"dialect": "optax", "chain": [call(f"optax.{name}", learning_rate=learning_rate, **kwargs)]}


def in_keras3(name, **config):
    return "keras3", {"class_name": name, "config": {"learning_rate": 0.05, "loss_scale_factor": None, **config}}


def scheduled(name, **config):
    return in_keras3(
        "SGD", learning_rate={"module": "keras.optimizers.schedules", "class_name": name, "config": config}
    )


SOURCES = {
    f"{path.parent.name}/{path.stem}": (
        path.parent.name.replace("addons", "keras2-legacy"),
        json.loads(path.read_text()),
    )
    for path in sorted((ROOT / "tests/data/configs").glob("*/*.json"))
} | {
    "torch/sgd": in_torch("SGD", momentum=0.9, nesterov=True),
    "torch/sgd_decay": in_torch("SGD", ("StepLR", {"step_size": 3, "gamma": 0.5}), weight_decay=0.3),
    "torch/momentum_scheduled": in_torch(
        "SGD", ("MultiStepLR", {"milestones": [2, 5, 5]}), momentum=0.8, weight_decay=0.1
    ),
    "torch/adam": in_torch("Adam", ("LinearLR", {"total_iters": 6}), eps=0.01, weight_decay=0.2),
    "torch/adamw": in_torch(
        "AdamW", ("CosineAnnealingWarmRestarts", {"T_0": 3, "T_mult": 2}), eps=0.0, weight_decay=0.2
    ),
    "torch/nadam": in_torch("NAdam", eps=0.01),
    "torch/adamax": in_torch("Adamax", ("ExponentialLR", {"gamma": 0.9}), eps=0.01),
    "torch/adagrad": in_torch("Adagrad", lr_decay=0.1, eps=0.01),
    "torch/adadelta": in_torch("Adadelta", ("ConstantLR", {"total_iters": 4}), eps=0.01),
    "torch/rmsprop": in_torch("RMSprop", ("PolynomialLR", {"total_iters": 9, "power": 2}), eps=0.01, centered=True),
    "optax/sgd": in_optax("sgd", momentum=0.9),
    "optax/adamw": in_optax(
        "adamw",
        call("optax.linear_schedule", init_value=0.1, end_value=0.01, transition_steps=8),
        eps=0.01,
        weight_decay=0.2,
    ),
    "optax/nadam": in_optax("nadam", eps=0.01),
    "optax/rmsprop": in_optax("rmsprop", momentum=0.5, eps=0.01),
    "optax/adagrad": in_optax("adagrad", eps=0.05),
    "optax/lion": in_optax("lion", weight_decay=0.3),
    "optax/lamb": in_optax("lamb", eps=0.01),
    "keras3/decayed_momentum": in_keras3("SGD", momentum=0.9, weight_decay=0.3, clipvalue=0.3),
    "keras3/global_norm": in_keras3("Adadelta", global_clipnorm=0.5, epsilon=0.01),
    "keras3/short_piecewise": scheduled("PiecewiseConstantDecay", boundaries=[2, 6], values=[0.1, 0.3, 0.02]),
    "keras3/short_exponential": scheduled("ExponentialDecay", initial_learning_rate=0.1, decay_steps=4, decay_rate=0.5),
    "keras3/short_warmup": scheduled(
        "CosineDecay", initial_learning_rate=0.01, decay_steps=6, alpha=0.1, warmup_target=0.2, warmup_steps=4
    ),
    "keras3/short_linear": scheduled(
        "PolynomialDecay", initial_learning_rate=0.1, decay_steps=6, end_learning_rate=0.02
    ),
}


def convert(tmp_path, config, dialect, *args):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return subprocess.run(
        ["onnx-resume", "convert", tmp_path / "config.json", "--to", dialect, *args], capture_output=True, text=True
    )


def as_constructed(config):
    """Keras's own deserialize resets legacy Nadam's momentum schedule."""
    if config.get("class_name") == "Nadam" and "decay" in config["config"]:
        return config | {"config": config["config"] | {"schedule_decay": config["config"]["decay"]}}
    return config


@pytest.fixture
def movement(recorder):
    def in_framework(dialect, config):
        if dialect in ("torch", "optax"):
            end = (torch_trajectory if dialect == "torch" else optax_trajectory)(config["chain"], START, GRADIENTS)
        else:
            request = {"config": config, "start": START, "gradients": GRADIENTS}
            keras3 = "torch" if ".backend.torch." in config.get("module", "") else "keras3"
            end = recorder.ask(keras3 if dialect == "keras3" else "keras2", request)["weight"]
        return np.subtract(end, START)

    return in_framework


@pytest.mark.parametrize(
    "name", sampled(SOURCES, covering=lambda name: [name.split("/")[1]], spreading=lambda name: SOURCES[name][0])
)
def test_each_conversion_is_exact_or_says_why_not(tmp_path, movement, name):
    own, config = SOURCES[name]
    expected = movement(own, as_constructed(config))
    close = {"rtol": 2e-4, "atol": 1.5e-6}
    for dialect in DIALECTS:
        exact = convert(tmp_path, config, dialect)
        if exact.returncode == 0:
            converted = json.loads(exact.stdout)
            np.testing.assert_allclose(movement(dialect, converted), expected, err_msg=dialect, **close)
            if not name.startswith("addons"):
                back = convert(tmp_path, converted, own)
                assert back.returncode == 0, back.stderr
                np.testing.assert_allclose(
                    movement(own, json.loads(back.stdout)), expected, err_msg=f"from {dialect}", **close
                )
            continue
        assert exact.returncode == 1 and not exact.stdout and (dialect != own or name.startswith("addons"))
        approximate = convert(tmp_path, config, dialect, "--approximate")
        if approximate.returncode == 0:
            differences = [line.removeprefix("differs in ") for line in approximate.stderr.splitlines()]
            assert differences and all(difference in exact.stderr for difference in differences)
            assert np.isfinite(movement(dialect, json.loads(approximate.stdout))).all()
        else:
            assert ("MultiOptimizer" if "multi" in name else "no built-in optimizer") in approximate.stderr


@pytest.mark.parametrize(
    ("config", "dialect", "class_name", "settings"),
    [
        ("RMSPROP", "keras2", "RMSprop", {"rho": 0.9}),
        ({"class_name": "adam", "config": {"lr": 0.5}}, "keras3", "Adam", {"learning_rate": 0.5}),
        ({"class_name": "experimentalsgd", "config": {"momentum": 0.5}}, "keras2-legacy", "SGD", {"momentum": 0.5}),
        ({"class_name": "Custom>Adagrad", "config": {"epsilon": 0.5}}, "keras3", "Adagrad", {"epsilon": 0.5}),
        (
            {"class_name": "Adam", "config": {"is_legacy_optimizer": True, "epsilon": 0}},
            "keras3",
            "Adam",
            {"epsilon": 1e-7},
        ),
        (
            {"class_name": "Addons>AdamW", "config": {"learning_rate": 0.5, "weight_decay": 0.1}},
            "keras3",
            "AdamW",
            {"weight_decay": 0.2},
        ),
        (
            {
                "class_name": "LossScaleOptimizerV1",
                "config": {
                    "optimizer": {"class_name": "SGD", "config": {}},
                    "loss_scale": {"class_name": "FixedLossScale", "config": {"loss_scale_value": 8}},
                },
            },
            "keras3",
            "SGD",
            {"loss_scale_factor": 8},
        ),
    ],
)
def test_notations(tmp_path, config, dialect, class_name, settings):
    converted = json.loads(convert(tmp_path, config, dialect).stdout)
    assert converted["class_name"] == class_name and settings.items() <= converted["config"].items()


def test_decay_becomes_a_schedule(tmp_path):
    rate = json.loads(convert(tmp_path, {"class_name": "SGD", "config": {"lr": 0.1, "decay": 0.01}}, "keras3").stdout)[
        "config"
    ]["learning_rate"]
    assert rate["class_name"] == "InverseTimeDecay"
    assert rate["config"] == {"initial_learning_rate": 0.1, "decay_steps": 1, "decay_rate": 0.01, "staircase": False}


def test_json_as_people_save_it(tmp_path):
    (tmp_path / "odd.json").write_bytes(b'\xef\xbb\xbf{"class_name": "SGD",\r\n"config": {"clipnorm": Infinity}}\r\n')
    assert (
        run("convert", tmp_path / "odd.json", "--to", "torch").stdout == run("convert", "sgd", "--to", "torch").stdout
    )
    assert (
        "'momentum' is nan"
        in convert(tmp_path, {"class_name": "SGD", "config": {"momentum": float("nan")}}, "torch").stderr
    )
    assert (
        "'mystery'"
        in convert(tmp_path, {"class_name": "SGD", "config": {"mystery": 1}}, "torch", "--approximate").stderr
    )
