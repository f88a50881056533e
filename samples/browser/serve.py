"""Lowers a run, and serves a page on which it trains. By default that is a Keras run on digits."""

import argparse
import contextlib
import functools
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import safetensors.numpy

HERE = Path(__file__).resolve().parent
PACKAGE = HERE.parents[1] / "plugin/js"


def call(*command: object, folder: Path | None = None) -> str:
    done = subprocess.run([*map(str, command)], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr.strip())
    return done.stdout


def make_digits_run(folder: Path) -> None:
    """The demo also writes files such as next.onnx, so it works in a folder of its own."""
    names = ["run.onnx", "rest.npz", "digits.keras"]
    if all((folder / name).exists() for name in names[:2]):
        return
    if taken := [name for name in names if (folder / name).exists()]:
        sys.exit(f"{folder / taken[0]} would be replaced. Choose another folder, or give --run and --data.")
    with tempfile.TemporaryDirectory() as scratch:
        call(sys.executable, HERE.parent / "digits/demo.py", scratch)
        for name in names:
            shutil.move(Path(scratch, name), folder / name)


def write_data(source: Path, site: Path) -> None:
    """The page reads safetensors. Its trainer finds, checks and casts the arrays."""
    with source.open("rb") as file:
        if file.read(2) != b"PK":
            shutil.copyfile(source, site / "data.safetensors")
            return
    arrays = {}
    with np.load(source) as archive:
        for name in archive:
            with contextlib.suppress(ValueError):  # An array of Python objects.
                if (array := archive[name]).dtype.kind in "biuf":
                    kind = "float32" if array.dtype == "float16" else array.dtype.newbyteorder("=")
                    arrays[name] = array.astype(kind, order="C")
    safetensors.numpy.save_file(arrays, site / "data.safetensors")


def install_packages(site: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(PACKAGE, Path(scratch, "js"), ignore=shutil.ignore_patterns("node_modules", "dist"))
        call("npm", "install", "--ignore-scripts", folder=copy)
        packed = call("npm", "pack", "--silent", folder=copy).split()[-1]
        call("npm", "install", "--no-save", "--no-audit", "--ignore-scripts", copy / packed, folder=site)


def build_site(run: Path, data: Path, site: Path, *, webgpu: bool) -> None:
    if data.is_dir():
        sys.exit(f"{data} is a folder. The page takes one .npz or safetensors file.")
    # It reads every row, so whatever is wrong with the data shows now.
    call("onnx-resume", "eval", run, "--data", data)
    if site.exists() and any(site.iterdir()) and not (site / "step.onnx").exists():
        sys.exit(f"{site} holds other files. Choose another folder.")
    site.mkdir(exist_ok=True)
    call("onnx-resume", "lower", run, *["--portable"] * webgpu, "-o", site / "step.onnx")
    shutil.copytree(HERE / "page", site, dirs_exist_ok=True)
    write_data(data, site)
    with run.open("rb") as file:
        run_id = hashlib.file_digest(file, "sha256").hexdigest()
    (site / "site.json").write_text(json.dumps({"runId": run_id, "webgpu": webgpu}))
    install_packages(site)


def serve(arguments: argparse.Namespace) -> None:
    folder = arguments.folder
    handler = functools.partial(SimpleHTTPRequestHandler, directory=str(folder / "site"))
    try:
        server = ThreadingHTTPServer(("127.0.0.1", arguments.port), handler)
    except (OSError, OverflowError) as error:
        sys.exit(f"cannot listen on port {arguments.port}: {error}. Give another with --port.")
    with server:
        folder.mkdir(parents=True, exist_ok=True)
        if not arguments.run:
            make_digits_run(folder)
        run, data = arguments.run or folder / "run.onnx", arguments.data or folder / "rest.npz"
        build_site(run, data, folder / "site", webgpu=arguments.webgpu)
        print(f"Open http://127.0.0.1:{server.server_port}/ and press Ctrl-C here when you are done.", flush=True)
        server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files go")
    parser.add_argument("--run", type=Path, help="a run of your own")
    parser.add_argument("--data", type=Path, help="its data, as an .npz or safetensors file")
    parser.add_argument("--port", type=int, default=8000, help="0 for any that is free")
    parser.add_argument("--webgpu", action="store_true", help="train on the GPU, and not in WebAssembly")
    arguments = parser.parse_args()
    if bool(arguments.run) != bool(arguments.data):
        parser.error("--run and --data go together")
    try:
        with contextlib.suppress(KeyboardInterrupt):
            serve(arguments)
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
