"""A training step: `train` beside PyTorch, and the lowered step beside the other ways to train an ONNX model."""

import os
from functools import partial
from pathlib import Path

import numpy as np

from bench.measuring import THREADS, Cost, command, in_process, in_turns, repeated, report

LOWERED = ("MLP", "MNIST network", "ResNet-18", "distilgpt2", "LSTM")


def prepare(name, folder):
    """Writes the run and a batch."""
    import onnx_resume

    from bench.models import MODELS, loss

    model, x, y, optimizer = MODELS[name]()
    loss(model(x), y).backward()
    optimizer.step()
    onnx_resume.export(model, Path(folder, "run.onnx"), optimizer=optimizer, loss=loss, example=(x, y))
    np.savez(Path(folder, "batch.npz"), x=x, y=y)
    return len(x)


def prepare_peers(name, folder):
    """Each gets the model with its loss in a form that it can differentiate, at the batch's own shape."""
    import onnx
    import onnxsim
    import torch

    from bench.models import MODELS, loss

    class WithLoss(torch.nn.Sequential):
        def forward(self, x, y):
            if not y.is_floating_point():
                return loss(self[0](x), y)
            return -(self[0](x).softmax(-1).log() * y).sum(-1).mean()

    def export(y):
        options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False, "opset_version": 17}
        names = {"input_names": ["x", "y"], "output_names": ["loss"]}
        torch.onnx.export(WithLoss(model), (x, y), "graph.onnx", dynamo=False, **options, **names)
        return onnx.load("graph.onnx")

    os.chdir(folder)
    model, x, y, _ = MODELS[name]()
    Path("trained.txt").write_text("\n".join(name for name, _ in WithLoss(model).named_parameters()))
    graph = export(y)
    for node in graph.graph.node:
        # Its gradients read the optional outputs.
        wanted = {"SoftmaxCrossEntropyLoss": 2, "Dropout": 2, "LayerNormalization": 3}.get(node.op_type, 0)
        node.output.extend([f"{node.output[0]}/{i}" for i in range(len(node.output), wanted)])
    onnx.save(graph, "onnxruntime_training.onnx")
    one_hot = torch.nn.functional.one_hot(y, model(x).shape[-1]).float()
    np.savez("one_hot.npz", x=x, y=one_hot)
    graph = export(one_hot)
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array([len(x), -1]), "flat"))
    for node in graph.graph.node:
        if node.op_type == "Flatten":  # It has no gradient there.
            node.CopyFrom(onnx.helper.make_node("Reshape", [*node.input, "flat"], node.output))
    onnx.save(onnxsim.simplify(graph, perform_optimization=False)[0], "onnxsim.onnx")


def torch_step(name, compiled=False):
    import torch

    from bench.models import MODELS, loss

    torch.set_num_threads(THREADS)
    model, x, y, optimizer = MODELS[name]()

    if compiled:
        model = torch.compile(model)

    def step():
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()

    return repeated(step)


def trainer_step(folder):
    import onnx_resume

    trainer = onnx_resume.load(Path(folder, "run.onnx")).trainer(threads=THREADS)
    return repeated(partial(trainer.step, dict(np.load(Path(folder, "batch.npz")))))


def train(folder):
    from bench.models import MODELS

    for name in MODELS:
        rows = in_process("steps:prepare", name, folder)
        ours, peer, compiled = in_turns(
            partial(in_process, "steps:trainer_step", folder),
            partial(in_process, "steps:torch_step", name),
            partial(in_process, "steps:torch_step", name, "compiled"),
        )
        whole = command(
            *("onnx-resume", "train", folder / "run.onnx", "--data", folder / "batch.npz", "--batch-size", rows),
            *("--steps", 5, "--threads", THREADS, "-o", folder / "next.onnx"),
        )
        report(f"`train` step, {name}", Cost(ours.seconds, whole.megabytes), peer, "torch")
        report(f"`train` step, {name}", Cost(ours.seconds), compiled, "torch.compile")


def session_options():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return options


def lowered_step(folder):
    import onnxruntime
    import safetensors.numpy

    session = onnxruntime.InferenceSession(Path(folder, "step.onnx"), session_options())
    names = [output.name.removeprefix("next/") for output in session.get_outputs()]
    feeds = safetensors.numpy.load_file(Path(folder, "step.state.safetensors")) | dict(
        np.load(Path(folder, "batch.npz"))
    )
    return repeated(lambda: feeds.update(zip(names[1:], session.run(None, feeds)[1:], strict=True)))


def onnxruntime_training_step(folder):
    import onnx
    from onnxruntime.training import api, artifacts

    os.chdir(folder)
    model, trained = onnx.load("onnxruntime_training.onnx"), Path("trained.txt").read_text().split()
    frozen = [tensor.name for tensor in model.graph.initializer if tensor.name not in trained]
    artifacts.generate_artifacts(model, trained, frozen, optimizer=artifacts.OptimType.AdamW)
    state = api.CheckpointState.load_checkpoint("checkpoint")
    module = api.Module("training_model.onnx", state, session_options=session_options())
    optimizer, batch = api.Optimizer("optimizer_model.onnx", module), dict(np.load("batch.npz"))
    optimizer.set_learning_rate(1e-6)
    module.train()
    return repeated(lambda: (module(batch["x"], batch["y"]), optimizer.step(), module.lazy_reset_grad()))


def onnxsim_step(folder):
    import onnx
    import onnxsim

    os.chdir(folder)
    model, trained = onnx.load("onnxsim.onnx"), Path("trained.txt").read_text().split()
    # Its own simplifier has folded a table of positions away.
    loop = onnxsim.compile_training_loop(
        model, "loss", [each.name for each in model.graph.initializer if each.name in trained]
    )
    return repeated(partial(loop, dict(np.load("one_hot.npz")), 1e-6))


def lowered(folder):
    for name in LOWERED:
        in_process("steps:prepare", name, folder)
        in_process("steps:prepare_peers", name, folder)
        command("onnx-resume", "lower", folder / "run.onnx", "-o", folder / "step.onnx")
        ours, *peers = in_turns(
            partial(in_process, "steps:lowered_step", folder),
            partial(
                in_process, "steps:onnxruntime_training_step", folder, python=os.environ["ONNX_RESUME_PEER_PYTHON"]
            ),
            partial(in_process, "steps:onnxsim_step", folder),
        )
        for peer, peer_name in zip(peers, ["onnxruntime-training", "onnxsim"], strict=True):
            report(f"Lowered step, {name}", Cost(ours.seconds), peer and Cost(peer.seconds), peer_name)
