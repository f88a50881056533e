"""Moving a state from file to file beside copying it, and from memory to file beside safetensors."""

import os
import statistics
from functools import partial
from pathlib import Path

from bench.measuring import Cost, command, in_process, in_turns, peak_megabytes, report, seconds_of


def _stepped(widths):
    """A chain of linear layers with AdamW's state. Tensors differ, as real ones do."""
    import torch

    model = torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:]))
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model.parameters():
        optimizer.state[weight] = {"step": torch.tensor(7.0), "exp_avg": weight.data / 9, "exp_avg_sq": weight.data**2}
    return model, optimizer, torch.zeros(2, widths[0])


def write_torch(folder, with_values, *widths):
    import onnx
    import torch

    model, optimizer, _ = _stepped(list(map(int, widths)))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, Path(folder, "checkpoint.pt"))
    # The graph that torch.onnx.export would write, which takes it minutes for thousands of layers.
    make, weights = onnx.helper, model.state_dict()
    nodes = [
        make.make_node("Gemm", [f"h{i}", f"{i}.weight", f"{i}.bias"], [f"h{i + 1}"], transB=1)
        for i in range(len(model))
    ]
    ends = [make.make_tensor_value_info(f"h{i}", 1, ["batch", int(widths[i])]) for i in (0, len(model))]
    graph = make.make_graph(nodes, "chain", ends[:1], ends[1:])
    for name, value in weights.items():
        if with_values == "True":
            graph.initializer.append(onnx.numpy_helper.from_array(value.numpy(), name))
        else:
            graph.input.append(make.make_tensor_value_info(name, 1, value.shape))
    onnx.save(make.make_model(graph, opset_imports=[make.make_opsetid("", 17)]), Path(folder, "graph.onnx"))


def write_keras(folder, width, layers):
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    width = int(width)
    model = keras.Sequential([keras.Input((width,)), *(keras.layers.Dense(width) for _ in range(int(layers)))])
    model.compile("adam", "mse")
    model.fit(*[keras.random.normal((2, width))] * 2, verbose=0)
    model.save(Path(folder, "checkpoint.keras"))


def _writing(output, *arguments):
    """Each side starts without an output and without writes that wait, and leaves room for the other."""

    def side():
        for earlier in output.parent.glob("out*"):
            earlier.unlink()
        os.sync()
        return command(*arguments, output)

    return side


def _there_and_back(label, checkpoint, *options, rounds=9):
    folder, target = checkpoint.parent, "keras" if checkpoint.suffix == ".keras" else "torch"
    inspecting = partial(command, "onnx-resume", "inspect")

    def copying(source):
        return _writing(folder / "out.copy", "sh", "-c", 'cp "$0" "$1" && sync "$1"', source)

    exporting = _writing(folder / "out.onnx", "onnx-resume", "export", checkpoint, *options, "--plain-loop", "-o")
    peer, ours = in_turns(copying(checkpoint), exporting, rounds=rounds)
    report(f"`export`, {label}", ours, Cost(peer.seconds), "cp")
    report(f"`inspect` of the checkpoint, {label}", *in_turns(partial(inspecting, checkpoint)))
    report(f"`inspect` of the run, {label}", *in_turns(partial(inspecting, folder / "out.onnx")))

    checkpoint.unlink()
    (folder / "back").mkdir()
    largest = max(folder.glob("out.onnx*"), key=lambda path: path.stat().st_size)
    peer, ours = in_turns(
        _writing(folder / "back/out.copy", "sh", "-c", 'cp "$0" "$1" && sync "$1"', largest),
        _writing(
            folder / f"back/out{checkpoint.suffix}", "onnx-resume", "import", folder / "out.onnx", "--to", target, "-o"
        ),
        rounds=rounds,
    )
    report(f"`import`, {label}", ours, Cost(peer.seconds), "cp")


def _through_torch(folder, label, widths, with_values=False, rounds=9):
    folder.mkdir()
    in_process("files:write_torch", folder, with_values, *widths)
    _there_and_back(label, folder / "checkpoint.pt", "--graph", folder / "graph.onnx", "--loss", "mse", rounds=rounds)


def adam_state(folder):
    _through_torch(folder / "torch", "PyTorch, 1.5 GB", [2048] * 31, with_values=True)
    in_process("files:write_keras", folder, 2048, 30)
    _there_and_back("Keras, 1.5 GB", folder / "checkpoint.keras")
    in_process("files:write_keras", folder, 64, 3)
    small = _writing(folder / "out.onnx", "onnx-resume", "export", folder / "checkpoint.keras", "-o")
    report("`export`, Keras, 0.2 MB", *in_turns(small))


def large_state(folder):
    _through_torch(folder / "large", "15 GB with tensors of 2.3 GB", [24000, 24000, *[4096] * 35], rounds=1)


def many_tensors(folder):
    for count in (2_000, 20_000):
        _through_torch(folder / str(count), f"{count:,} small tensors", [64] * (count // 6 + 1))


def save_live(folder, frozen):
    """With `frozen` layers, the time is that of a later save beside an earlier one."""
    import onnx_resume.torch
    import safetensors.torch

    frozen = int(frozen)
    model, optimizer, x = _stepped([2048] * (frozen + 1) + [40] if frozen else [2048] * 31)
    for weight in model[:frozen].parameters():
        del optimizer.state[weight.requires_grad_(False)]
    graph = onnx_resume.torch.trace(model, example=(x, model(x).detach()), loss="mse")
    tensors = dict(model.state_dict())
    for name, weight in model.named_parameters():
        tensors |= {f"{name}/{slot}": value for slot, value in optimizer.state.get(weight, {}).items()}

    def theirs():
        safetensors.torch.save_file(tensors, Path(folder, "out.safetensors"))
        with Path(folder, "out.safetensors").open() as file:
            os.fsync(file.fileno())

    def cost(work):
        onnx_resume.wait_for_saves()
        for earlier in Path(folder).glob("out*"):
            earlier.unlink()
        os.sync()
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
        before = peak_megabytes()
        return Cost(seconds_of(work), peak_megabytes() - before)

    ours = partial(
        onnx_resume.export, model, Path(folder, "out.onnx"), optimizer=optimizer, graph=graph, plain_loop=True
    )
    ours()  # The first export has the proof.
    costs = zip(*((cost(ours), cost(partial(ours, wait=False)), cost(theirs)) for _ in range(9)), strict=True)
    return [(statistics.median(each.seconds for each in own), max(each.megabytes for each in own)) for own in costs]


def live_save(folder):
    for label, frozen in (("1.5 GB", 0), ("400 MB frozen and 1 MB trained", 24)):
        ours, stall, peer = in_process("files:save_live", folder, frozen)
        report(f"Live save, {label} (memory: added)", Cost(*ours), Cost(*peer), "safetensors")
        report("The same with `wait=False`, until it returns", Cost(*stall), Cost(*peer), "safetensors")
