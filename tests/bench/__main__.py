"""Measures us beside each peer, and prints the tables of docs/speed.md."""

import argparse
import importlib.metadata
import platform
import re
import tempfile
from pathlib import Path

from bench import files, growth, proofs, steps, updates
from bench.measuring import THREADS

BENCHMARKS = {
    "files": files.adam_state,
    "large": files.large_state,
    "many": files.many_tensors,
    "live": files.live_save,
    "growth": growth.start_up,
    "proof": proofs.first_export,
    "updates": updates.fused,
    "train": steps.train,
    "lowered": steps.lowered,
}

parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {', '.join(BENCHMARKS)}; all by default")
parser.add_argument("--folder", help="where the files go; `large` needs 35 GB there")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")

processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
print(f"{processor}, {platform.system()}, {THREADS} threads, PyTorch {importlib.metadata.version('torch')}\n")
print("| Work | Ours | Peer | Ratio | Our memory | Peer's |\n|---|---|---|---|---|---|", flush=True)
for name in arguments.names or BENCHMARKS:
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        BENCHMARKS[name](Path(folder))
