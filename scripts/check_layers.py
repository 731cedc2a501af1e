"""Fails if a layer includes one above it, if a public name is in a header that is not installed, if the public
interface reaches a header of a private dependency, or if an example uses what is not public.
"""

import re
import sys
from pathlib import Path

from tidy import ROOT, project_files

# What each layer may include, beside itself.
BASE = ["core", "torch_internals", "formats"]
BELOW = {
    "core": [],
    "torch_internals": ["core"],
    "formats": ["core", "torch_internals"],
    "kernels": [*BASE],
    "models": [*BASE, "kernels"],
    "data": [*BASE],
    "distributed": [*BASE, "kernels"],
    "engine": [*BASE, "kernels", "models", "data", "distributed"],
    "handlers": [*BASE, "models", "data", "distributed", "engine"],
    "trackers": [*BASE, "models", "data", "distributed", "engine", "handlers"],
    "launch": [*BASE, "models", "distributed"],
}
# It is installed too, but no other header includes it.
MPI_HEADER = ROOT / "distributed/mpi.h"
INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)')
PUBLIC_NAMESPACE = re.compile(r"^namespace lockstep(::(?!detail)\w+)* \{", re.MULTILINE)
PRIVATE = re.compile(
    r"(CLI|c10/cuda|ATen/cuda|archive|cuda|curl|gloo|hwy|jpeglib|mpi|nccl|nlohmann|omp|openssl|png|spdlog|webp|zlib)\b"
)


def problems_in(file: Path, is_public: bool) -> list[str]:
    layer = file.relative_to(ROOT).parts[0]
    problems = []
    if (
        file.suffix == ".h"
        and file != MPI_HEADER
        and layer != "launch"
        and not is_public
        and PUBLIC_NAMESPACE.search(file.read_text())
    ):
        problems.append(f"{file.relative_to(ROOT)}: it is not installed, so its names belong in lockstep::detail")
    for number, line in enumerate(file.read_text().splitlines(), 1):
        if not (include := INCLUDE.match(line)):
            continue
        place = f"{file.relative_to(ROOT)}:{number}"
        folders = include[2].split("/")
        if include[1] == '"':
            problems.append(f"{place}: write the library's includes as <lockstep/...>")
        elif folders[0] == "lockstep" and folders[1] not in (layer, *BELOW[layer]):
            problems.append(f"{place}: {layer} may not include {include[2]}")
        elif is_public and PRIVATE.match(include[2]):
            problems.append(f"{place}: <lockstep/lockstep.h> reaches this header, so it may not include {include[2]}")
    return problems


def main() -> None:
    public = project_files(ROOT / "lockstep.h") | project_files(ROOT / "distributed/sync_batch_norm.h")
    files = [file for layer in BELOW for pattern in ("*.h", "*.cpp") for file in sorted((ROOT / layer).rglob(pattern))]
    problems = [problem for file in files for problem in problems_in(file, file in public)]
    for file in sorted((ROOT / "examples").rglob("*")):
        if file.suffix in (".h", ".cpp") and re.search(r"\bdetail(::|_)", file.read_text()):
            problems.append(f"{file.relative_to(ROOT)}: users copy the examples, so they may not use `detail`")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
