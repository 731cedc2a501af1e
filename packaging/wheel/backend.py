"""The build back end of pyproject.toml. It leaves the wheel to `./run wheel`, which installs what compiling needs."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from scikit_build_core import build

build_sdist = build.build_sdist


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Any = None) -> str:
    return str(build.prepare_metadata_for_build_wheel(metadata_directory, {"wheel.cmake": "false"}))


def build_wheel(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    # pip's PYTHONPATH would hide the packages of the environment that ./run enters.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(["bash", "run", "wheel"], env=variables, check=True)
    (wheel,) = Path("build/dist").glob("*.whl")
    shutil.copy(wheel, wheel_directory)
    return wheel.name
