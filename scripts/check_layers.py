"""Fails if a layer includes one above it, if a public name is in a header that is not installed, if the public
interface reaches a header of a private dependency, if LibTorch's private interfaces are used outside torch_internals/,
or if an example or a part of a job uses what is not public.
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
    "jobs": [*BASE, "models", "data", "distributed", "engine", "handlers", "trackers", "lockstep.h"],
}
# Programs, whose headers are not installed.
PROGRAMS = ("launch", "jobs")
WITHOUT_DETAIL = {
    "examples": "users copy the examples",
    "jobs": "all of a job but its command runs on the public interface",
}
# It is installed too, but no other header includes it.
MPI_HEADER = ROOT / "distributed/mpi.h"
INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)')
PUBLIC_NAMESPACE = re.compile(r"^namespace lockstep(::(?!detail)\w+)* \{", re.MULTILINE)
PRIVATE = re.compile(
    r"(CLI|c10/cuda|ATen/(ATen|Context|cuda|ops)"
    r"|archive|cuda|curl|gloo|hwy|jpeglib|mpi|nccl|nlohmann|omp|openssl|png|spdlog|webp|zlib)\b"
)

# An interface of LibTorch's is private if PyTorch marks it so, or offers it neither to C++ users nor to authors of
# extensions. So these are public: every ATen operator with a schema (`_foreach_add` too), calling one by its name,
# torch::Library, custom autograd functions, autocast's switches, allocators, torch::monitor and torch::jit::Module.
TORCH_INTERNALS = {
    "marked as internal": r"\b(at|c10|torch|autograd)::(\w+::)*(impl|detail|internal|native)::"
    r"|\bunsafe(Get|Release|_\w+\()",
    "a tensor's insides": r"\b(Tensor|Storage|Generator)Impl\b|(\.|->)(_(version|base|fw_grad)|getIntrusivePtr)\("
    r"|\bset_data_ptr|\bgetWeakStorageImpl\b",
    "autograd's graph": r"\bautograd::(?!(Function|AutogradContext|variable_list|tensor_list|grad|backward)\b)"
    r"|\bgrad_fn\(\)(\.|->)|\bAutograd(Meta|State)\b",
    "the dispatcher's machinery": r"\b(DispatchKeySet|key_set|redispatch\w*|functorch)\b|\bRecordFunction"
    r"|\bat::\w*(Callback|RecordFunction)|\"mkldnn::",
    "Caffe2's or Gloo's own": r"\bcaffe2::serialize\b|\bFLAGS_caffe2|\bnamespace gloo\b",
    "a private header": r"<(caffe2/|gloo/|c10/\w+/impl/|ATen/(native/|detail/|record_function|\w*Impl\.h)"
    r"|torch/csrc/(?!autograd/(autograd|custom_function)\.h|monitor/|distributed/c10d/|cuda/nccl\.h))",
}
# PyTorch offers c10d's stores and back ends to authors of back ends, though it changes them freely. They stay behind
# Lockstep's own interfaces in these folders, and every test with several ranks runs them.
C10D = re.compile(r"\bc10d::|<torch/csrc/(distributed/|cuda/nccl\.h)")
C10D_ADAPTERS = ("distributed/backends", "distributed/gpu", "distributed/startup")


def torch_internals_in(file: Path) -> list[str]:
    path = file.relative_to(ROOT)
    if path.is_relative_to("torch_internals"):
        return []
    problems = []
    for number, line in enumerate(file.read_text().splitlines(), 1):
        code = re.sub(r"(^|\s)//.*", "", line)
        for kind, pattern in TORCH_INTERNALS.items():
            if found := re.search(pattern, code):
                problems.append(f"{path}:{number}: `{found[0]}` is private to LibTorch ({kind}). See torch_internals/")
        if C10D.search(code) and not any(path.is_relative_to(folder) for folder in C10D_ADAPTERS):
            problems.append(f"{path}:{number}: c10d may be used only in {', '.join(C10D_ADAPTERS)}")
    return problems


def problems_in(file: Path, is_public: bool) -> list[str]:
    layer = file.relative_to(ROOT).parts[0]
    problems = []
    if (
        file.suffix == ".h"
        and file != MPI_HEADER
        and layer not in PROGRAMS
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
    problems += [problem for file in files for problem in torch_internals_in(file)]
    for folder, reason in WITHOUT_DETAIL.items():
        for file in sorted((ROOT / folder).rglob("*")):
            is_checked = file.suffix in (".h", ".cpp") and not file.is_relative_to(ROOT / "jobs/command")
            if is_checked and re.search(r"\bdetail(::|_)", file.read_text()):
                problems.append(f"{file.relative_to(ROOT)}: it may not use `detail`, since {reason}")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
