"""make_wheel.py FOLDER: builds the wheel, and bundles the libraries that it needs. `./run wheel` calls it."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scikit_build_core.build import build_wheel

ENVIRONMENT = Path(os.environ["LOCKSTEP_ENVIRONMENT"])
IS_CONDA = (ENVIRONMENT / "conda-meta").is_dir()

FROM_PYTORCH = ["libtorch*", "libc10*", "libgomp.so*", "libcudart.so*", "libnvrtc*"]

# A file of each library that is compiled in, for its licence.
COMPILED_IN = ["CLI/CLI.hpp", "nlohmann/json.hpp", "hwy/highway.h", "include/archive.h"]


def quietly(*command: str | Path) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stdout)


def compile_wheel(folder: Path) -> Path:
    settings = {"cmake.define.LOCKSTEP_PYTORCH": sys.executable}
    if IS_CONDA:
        settings["cmake.define.LibArchive_LIBRARY"] = str(ENVIRONMENT / "lib/libarchive.a")
    os.environ.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(len(os.sched_getaffinity(0))))
    return folder / str(build_wheel(str(folder), settings))


def bundle_libraries(wheel: Path, folder: Path) -> Path:
    """auditwheel also gives it the tag of the oldest systems that have all the symbols it uses."""
    os.environ["AUDITWHEEL_LD_LIBRARY_PATH"] = str(ENVIRONMENT / "lib")
    flags = [f"--exclude={name}" for name in FROM_PYTORCH]
    flags.append("--disable-isa-ext-check")  # conda-forge's C runtime asks for x86-64-v2, as NumPy does.
    quietly("auditwheel", "repair", "--wheel-dir", folder, *flags, wheel)
    (bundled,) = folder.iterdir()
    return bundled


def licences_of(file: str) -> tuple[str, list[Path]]:
    """The name and the licence files of the installed package that has this file."""
    if not IS_CONDA:
        name = subprocess.check_output(["dpkg-query", "--search", f"*/{file}"], text=True).partition(":")[0]
        return name, [Path("/usr/share/doc", name, "copyright")]
    records = (json.loads(record.read_text()) for record in (ENVIRONMENT / "conda-meta").glob("*.json"))
    package = next(record for record in records if any(f"/{path}".endswith(f"/{file}") for path in record["files"]))
    licences = [path for path in Path(package["extracted_package_dir"], "info/licenses").rglob("*") if path.is_file()]
    if not licences:
        sys.exit(
            f"error: conda's cache has lost the licence of {package['name']}. Delete {ENVIRONMENT}, and run this again."
        )
    return package["name"], licences


def add_licences(contents: Path) -> None:
    (metadata,) = contents.glob("*.dist-info")
    bundled = [re.sub(r"-[0-9a-f]{8}(?=\.)", "", library.name) for library in contents.glob("*.libs/*")]
    for name, licences in map(licences_of, bundled + COMPILED_IN):
        (metadata / "licenses" / name).mkdir(exist_ok=True)
        for licence in licences:
            shutil.copy(licence, metadata / "licenses" / name)


def forget_environment(contents: Path) -> None:
    """conda's libraries look for settings in the environment's folder, which on a user's machine could be anyone's."""
    folder = os.fsencode(ENVIRONMENT)
    for file in [*contents.glob("*.libs/*"), *contents.glob("*/bin/*"), *contents.glob("*/lib/*.so")]:
        file.write_bytes(file.read_bytes().replace(folder, b"/nonexistent".ljust(len(folder), b"/")))


def main(destination: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        wheel = bundle_libraries(compile_wheel(scratch), scratch / "bundled")
        quietly("wheel", "unpack", "--dest", scratch / "unpacked", wheel)
        (contents,) = (scratch / "unpacked").iterdir()
        add_licences(contents)
        forget_environment(contents)
        destination.mkdir(parents=True, exist_ok=True)
        for older in destination.glob("*.whl"):
            older.unlink()
        subprocess.run(["wheel", "pack", "--dest-dir", destination, contents], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
