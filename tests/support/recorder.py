"""Keeps one process for each framework, since they cannot share one and take seconds to start.

pytest's workers share the folder of recordings, so each scenario is recorded once.
"""

import fcntl
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support.command import TENSORS, run

TESTS = Path(__file__).resolve().parents[1]


def _interpreter(framework):
    if framework in ("keras2", "legacy"):
        return os.environ["ONNX_RESUME_LEGACY_PYTHON"]
    return sys.executable


@dataclass
class Recording:
    folder: Path
    checkpoint: Path
    args: list
    data: dict
    expected: dict

    def export(self, output, *args):
        run("export", self.checkpoint, *self.args, *args, "-o", output)
        return output

    def listed(self, prefix):
        return [value for name, value in self.expected.items() if name.startswith(prefix)]

    def assert_ends_on(self, kind, saved, final):
        """Each of Keras's tensors of a kind is the one of ours that had its value at the save, and must end as it does.

        Tensors that were equal then, such as frozen biases, are paired in order.
        """
        unpaired = {name: value.astype("float32") for name, value in saved.items()}
        for before, after in zip(self.listed(f"saved/{kind}/"), self.listed(f"final/{kind}/"), strict=True):
            names = [name for name, value in unpaired.items() if np.array_equal(value, before.astype("float32"))]
            assert names, f"no {kind} of the run has the value {before}"
            del unpaired[names[0]]
            np.testing.assert_allclose(final[names[0]], after, err_msg=names[0], **TENSORS)
        assert kind != "weight" or not unpaired


class Recorder:
    def __init__(self, folder):
        self.folder = folder
        self.processes = {}

    def ask(self, framework, request):
        framework = "keras2" if framework == "legacy" else framework
        log = self.folder / f"{framework}-{os.getpid()}.log"
        if framework not in self.processes:
            settings = {
                "KERAS_BACKEND": framework if framework in ("jax", "torch") else "tensorflow",
                "PYTHONPATH": os.pathsep.join([str(TESTS), os.environ["PYTHONPATH"]]),
            }
            with log.open("w") as errors:
                self.processes[framework] = subprocess.Popen(
                    [_interpreter(framework), "-m", "support.framework", framework],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    text=True,
                    env=os.environ | settings | {"TF_ENABLE_ONEDNN_OPTS": "0"},
                )
        process = self.processes[framework]
        print(json.dumps(request), file=process.stdin, flush=True)
        reply = json.loads(process.stdout.readline() or json.dumps({"error": log.read_text()[-2000:]}))
        assert "error" not in reply, reply["error"]
        return reply

    def call(self, framework, function, **arguments):
        """Calls a function of a module in this folder, with the framework's toolbox first."""
        plain = {name: str(value) if isinstance(value, Path) else value for name, value in arguments.items()}
        return self.ask(framework, {"call": function, "legacy": framework == "legacy", "arguments": plain})["result"]

    def record(self, framework, scenario, live=False):
        folder = self.folder / f"{framework}-{scenario}{'-live' * live}"
        folder.mkdir(exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "reply.json").exists():
                request = {"scenario": scenario, "folder": str(folder), "legacy": framework == "legacy", "live": live}
                (folder / "reply.json").write_text(json.dumps(self.ask(framework, request)))
        reply = json.loads((folder / "reply.json").read_text())
        data, expected = (dict(np.load(folder / name)) for name in ("data.npz", "expected.npz"))
        return Recording(folder, folder / reply["checkpoint"], reply["args"], data, expected)

    def close(self):
        for process in self.processes.values():
            process.stdin.close()
            process.wait()
