"""Runs clang-tidy on the given sources, passing over those that it has already found clean.

Usage: tidy.py BUILD_FOLDER FILE...

Sources are checked in the units in which they are compiled. A result is cached by the content of the unit, of every
project file that it includes, of its command and of the settings. The command names the environment, and so stands for
the other headers.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = re.compile(r'^#include (?:<lockstep/([^>]+)>|"([^"]+)")', re.MULTILINE)


def project_files(source: Path) -> set[Path]:
    """The source, and the project's headers that it includes, however indirectly."""
    found: set[Path] = set()
    waiting = [source]
    while waiting:
        file = waiting.pop()
        if file in found:
            continue
        found.add(file)
        for public, local in INCLUDE.findall(file.read_text()):
            folders = [ROOT] if public else [file.parent, ROOT, ROOT / "tests", ROOT / "examples"]
            places = [folder / (public or local) for folder in folders]
            waiting.append(next(place for place in places if place.is_file()).resolve())
    return found


def cache_key(source: Path, command: str, tool: Path) -> str:
    digest = hashlib.sha256(f"{tool}\0{command.replace(str(ROOT), '')}\0".encode())
    for file in [ROOT / ".clang-tidy", Path(__file__), *sorted(project_files(source))]:
        digest.update(file.read_bytes() + b"\0")
    return digest.hexdigest()


def main(build: Path, files: list[Path]) -> int:
    tool = Path(os.environ["LOCKSTEP_LINTERS"]) / "clang-tidy"
    prefix = Path(os.environ["CONDA_PREFIX"])
    cache = Path(os.environ["LOCKSTEP_TIDY_CACHE"])
    cache.mkdir(parents=True, exist_ok=True)
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    # Clang has to read the headers that the environment's GCC does.
    toolchain = [
        f"--gcc-install-dir={next(prefix.glob('lib/gcc/*/[0-9]*'))}",
        f"--sysroot={next(prefix.glob('*/sysroot'))}",
        f"-isystem{prefix / 'include'}",
        "-Wno-unknown-warning-option",
    ]

    def is_clean(source: Path) -> bool:
        stamp = cache / cache_key(source, commands.get(source, ""), tool)
        if stamp.exists():
            return True
        arguments = [str(tool), "--quiet", f"-p={build}", *(f"--extra-arg={flag}" for flag in toolchain), str(source)]
        result = subprocess.run(arguments, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout or result.stderr, flush=True)
            return False
        stamp.touch()
        return True

    contents = {unit: project_files(unit) for unit in commands if "Unity" in unit.parts}
    # A source that several targets compile is checked once, in the largest unit.
    largest_first = sorted(contents, key=lambda unit: -len(contents[unit]))
    units = {next((unit for unit in largest_first if file in contents[unit]), file) for file in files}
    sources = sorted(units, key=lambda unit: -len(project_files(unit)))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(is_clean, sources)).count(False)
    print(f"clang-tidy: {len(sources) - failures} of {len(sources)} units are clean")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), [Path(name).resolve() for name in sys.argv[2:]]))
