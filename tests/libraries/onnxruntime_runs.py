import torch  # isort: skip. It brings a newer libstdc++ than the runtime would load.
import onnx
from onnxruntime.training import api, artifacts, onnxblock
from torch import nn

from libraries.common import DONE, STEPS, X, Y, finish, folder_of, perceptron, write_graph


def record(name, model, optimizer, loss="CrossEntropyLoss", rate=None, schedule=None, frozen=(), prefix="", **case):
    folder = folder_of(name)
    write_graph(model, folder)
    graph, saved = onnx.load(folder / "graph.onnx"), folder / "artifacts"
    (folder / "graph.onnx").unlink()
    saved.mkdir()
    trained = [name for name, _ in model.named_parameters() if name not in frozen]
    others = [each.name for each in graph.graph.initializer if each.name not in trained]
    artifacts.generate_artifacts(graph, trained, others, artifacts.LossType[loss], optimizer, saved, prefix)
    state = api.CheckpointState.load_checkpoint(saved / f"{prefix}checkpoint")
    module = api.Module(str(saved / f"{prefix}training_model.onnx"), state)
    stepper = api.Optimizer(str(saved / f"{prefix}optimizer_model.onnx"), module)
    scheduler = schedule and api.LinearLRScheduler(stepper, *schedule)
    if rate:
        stepper.set_learning_rate(rate)
    data = {"x": X, "labels": Y} if loss == "CrossEntropyLoss" else {"x": X, "target": X[..., :3].sigmoid()}
    losses = []
    for step in range(STEPS):
        if step == DONE:
            api.CheckpointState.save_checkpoint(state, saved / "step", include_optimizer_state=name != "stateless")
        losses.append(float(module.train()(*(each[step].numpy() for each in data.values()))))
        stepper.step()
        module.lazy_reset_grad()
        if scheduler:
            scheduler.step()
    final = {key: state.parameters[key].data for key in others if "running" in key}
    args = case.pop("args", ["--learning-rate", rate] if rate else [])
    path = "artifacts/step" if name in ("stateless", "sgd") else "artifacts"
    finish(folder, path, losses[DONE:] * (name != "stateless"), args, data=data, final=final, **case)


def layers(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), *middle, nn.Linear(7, 3))


ADAMW, optim = artifacts.OptimType.AdamW, onnxblock.optim
record("default", perceptron(), ADAMW, frozen=["2.weight"], prefix="mlp_")
clipped = optim.AdamW(betas=(0.8, 0.9), eps=1e-3, weight_decay=0.5, clip_grad=optim.ClipGradNorm(0.2))
record("clipped", layers(nn.GELU()), clipped, "MSELoss", rate=0.02)
# The Python class exchanges its two counts.
for warmup, total in ((9, 17), (19, 9)):
    answer = {"args": ["--schedule", f"linear:warmup={total},total={warmup}"], "refused": "exchanges"}
    record(f"scheduled-{warmup}", perceptron(), ADAMW, "BCEWithLogitsLoss", schedule=(warmup, total, 0.03), **answer)
record("normalized", layers(nn.Tanh(), nn.BatchNorm1d(7)), ADAMW, rate=0.02)
record("dropout", layers(nn.Dropout(0.5)), ADAMW, is_random=True)
record("stateless", perceptron(), ADAMW, refused="include_optimizer_state")
record("sgd", perceptron(), artifacts.OptimType.SGD, "L1Loss", rate=0.1, is_stateless=True)
