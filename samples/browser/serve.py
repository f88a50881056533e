"""Lowers a run, and serves a page on which it trains. By default that is a Keras run on digits."""

import argparse
import contextlib
import functools
import json
import shutil
import subprocess
import sys
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy

HERE = Path(__file__).resolve().parent


def write_data(source: Path, site: Path) -> None:
    """JavaScript casts nothing, so each array gets the name, the type and the rank of the step's input."""
    graph, arrays = onnx.load(site / "step.onnx", load_external_data=False).graph, np.load(source)
    state = {output.name.removeprefix("next/") for output in graph.output}
    data = {}
    for position, wanted in enumerate(each for each in graph.input if each.name not in state):
        key = "x" if position == 0 and wanted.name not in arrays else wanted.name
        if key not in arrays:
            sys.exit(f"{source} has no array '{wanted.name}'. Save one with that name.")
        declared = wanted.type.tensor_type
        array = arrays[key].astype(onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type), order="C")
        data[wanted.name] = array.reshape((*array.shape, 1)[: len(declared.shape.dim)])
    safetensors.numpy.save_file(data, site / "data.safetensors")


def build_site(run: Path, data: Path, site: Path) -> None:
    shutil.copytree(HERE / "page", site, dirs_exist_ok=True)
    subprocess.run(["onnx-resume", "lower", run, "-o", site / "step.onnx"], check=True)
    (site / "external-data.json").write_text(json.dumps([file.name for file in site.glob("step.onnx.*.data")]))
    write_data(data, site)
    subprocess.run(
        ["npm", "install", "--loglevel=error", "--no-audit", "--no-fund", "--ignore-scripts"], cwd=site, check=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files go")
    parser.add_argument("--run", type=Path, help="a run of your own")
    parser.add_argument("--data", type=Path, help="its data, as for `onnx-resume train`")
    parser.add_argument("--port", type=int, default=8000, help="0 for any that is free")
    arguments = parser.parse_args()
    if bool(arguments.run) != bool(arguments.data):
        parser.error("--run and --data go together")
    folder = arguments.folder
    if not arguments.run:
        subprocess.run([sys.executable, HERE.parent / "digits/demo.py", folder], check=True, stdout=subprocess.DEVNULL)
    build_site(arguments.run or folder / "run.onnx", arguments.data or folder / "rest.npz", folder / "site")

    handler = functools.partial(SimpleHTTPRequestHandler, directory=str(folder / "site"))
    with ThreadingHTTPServer(("127.0.0.1", arguments.port), handler) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"Open http://127.0.0.1:{server.server_port}/ and press Ctrl-C here when you are done.", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
