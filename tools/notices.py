"""The licences of all that the wheel carries, from the conda packages that it was built with."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

COMPILED_IN = ("cli11", "dlpack", "eigen", "flatbuffers", "indicators", "msgpack-cxx", "nlohmann_json")
# The package of GCC's library has only the exception to this licence.
GPL = Path(__file__).with_name("licences") / "GPL-3.0.txt"
PREAMBLE = """This package carries the libraries below. Each stays under its own licence.
They are conda-forge's builds, with other names for their files and symbols.
"""


def _licence_files(package: dict[str, Any], tools: Path) -> list[Path]:
    in_cache = Path(package["extracted_package_dir"], "info/licenses").rglob("*")
    installed = (tools / name for name in package["files"] if name.startswith("share/licenses/"))
    return sorted(file for file in (*in_cache, *installed) if file.is_file())


def notices(libraries: Iterable[Path], tools: Path) -> str:
    carried = {str(library.relative_to(tools.resolve())) for library in libraries}
    parts = [PREAMBLE]
    first_with: dict[str, str] = {}
    for record in sorted((tools / "conda-meta").glob("*.json")):
        package = json.loads(record.read_bytes())
        if package["name"] not in COMPILED_IN and carried.isdisjoint(package["files"]):
            continue
        parts.append(f"{'=' * 80}\n{package['name']} {package['version']}: {package['license']}\n")
        if not (files := _licence_files(package, tools)):
            warnings.warn(f"conda's cache has lost the licence of {package['name']}. Make {tools} anew.", stacklevel=1)
        if package["license"].startswith("GPL-3.0"):
            parts.append("The source is at https://gcc.gnu.org.\n")
            files.append(GPL)
        for file in files:
            text, label = file.read_text("utf-8", "replace"), f"{file.name} of {package['name']}"
            parts.append(f"--- {label}\n\n" + (f"The same as {first_with[text]}.\n" if text in first_with else text))
            first_with.setdefault(text, label)
    return "\n".join(parts)
