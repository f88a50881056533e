"""Other ONNX runtimes. Each takes a model's path and an example of its inputs, and gives a function that runs it."""

import functools
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import safetensors.numpy


def software_gpu():
    """The environment in which WebGPU runs on the Vulkan driver that Chromium brings."""
    folders = [Path("/usr/lib/chromium"), Path(shutil.which("chromium") or ".").resolve().parent]
    driver = next(path for folder in folders if (path := folder / "vk_swiftshader_icd.json").exists())
    return {"VK_ICD_FILENAMES": str(driver), "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1", "XDG_RUNTIME_DIR": "/tmp"}


def _of_session(session):
    return lambda feed: dict(zip([each.name for each in session.get_outputs()], session.run(None, feed), strict=True))


def on_cpu(path, _):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return _of_session(onnxruntime.InferenceSession(path, options))


def on_openvino(path, _):
    sys.modules["openvino_telemetry"] = None
    import openvino

    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1})
    return lambda feed: {name: np.array(value) for port, value in model(feed).items() for name in port.names}


def on_tract(path, example):
    os.environ["RUST_BACKTRACE"] = "0"
    import tract

    graph, model = onnx.load(path).graph, tract.onnx().load(str(path))
    for index, array in enumerate(example[each.name] for each in graph.input):
        kind = "bool" if array.dtype == bool else f"{array.dtype.kind}{8 * array.itemsize}"
        model.set_input_fact(index, ",".join([*map(str, array.shape), kind]))
    runnable = model.into_model().into_runnable()

    def step(feed):
        results = runnable.run([feed[each.name] for each in graph.input])
        return {each.name: value.to_numpy() for each, value in zip(graph.output, results, strict=True)}

    return step


@functools.cache
def _webgpu_device():
    import onnxruntime_ep_webgpu as plugin

    os.environ.update(software_gpu())
    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    return next(each for each in onnxruntime.get_ep_devices() if each.ep_name == plugin.get_ep_name())


def on_webgpu(path, _):
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices([_webgpu_device()], {})
    return _of_session(onnxruntime.InferenceSession(path, options, enable_fallback=False))


RUNTIMES = {"cpu": on_cpu, "openvino": on_openvino, "tract": on_tract, "webgpu": on_webgpu}


def steps_on(runtime, path, batches):
    """The outputs of a lowered step for each batch."""
    inputs = onnx.load(path).graph.input
    types = {each.name: onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type) for each in inputs}
    state, step, outputs = safetensors.numpy.load_file(path.with_suffix(".state.safetensors")), None, []
    for batch in batches:
        given = {**batch, **state}
        feed = {name: np.asarray(given[name if name in given else "x"], kind) for name, kind in types.items()}
        step = step or RUNTIMES[runtime](path, feed)
        outputs.append(step(feed))
        state = {name: outputs[-1][f"next/{name}"] for name in state}
    return outputs
