"""The command `lockstep`, which finds PyTorch and hands over to the program. It never imports torch, which is slow."""

import importlib.machinery
import os
import runpy
import shlex
import signal
import sys

PREFIX = os.path.dirname(os.path.abspath(__file__))
PACKAGES = os.path.dirname(PREFIX)


def _use_pytorch() -> None:
    """Checks it, and lets the programs find its libraries. They prefer a PyTorch beside them, so this does too."""
    with open(os.path.join(PREFIX, "built-for.txt")) as file:
        release, cuda = file.read().splitlines()
    release = release.partition("+")[0]
    pip = f"{shlex.quote(sys.executable)} -m pip install"

    found = importlib.machinery.PathFinder.find_spec("torch", [PACKAGES, *sys.path])
    if found is None or found.origin is None:
        sys.exit(f"lockstep: PyTorch is not installed. Install it with:\n  {pip} torch=={release}")
    folder = os.path.dirname(found.origin)
    installed = runpy.run_path(os.path.join(folder, "version.py"))
    if installed["__version__"].partition("+")[0] != release:
        sys.exit(
            f"lockstep: this Lockstep was built for PyTorch {release}, but {folder} is {installed['__version__']}. "
            f"Install that release with:\n  {pip} torch=={release}"
        )
    if cuda and installed["cuda"] and installed["cuda"].partition(".")[0] != cuda:
        sys.exit(
            f"lockstep: this Lockstep needs a PyTorch for CUDA {cuda} or for the CPU, but {folder} is for CUDA "
            f"{installed['cuda']}. Install the usual one with:\n  {pip} --force-reinstall torch=={release}"
        )
    if os.path.dirname(folder) != PACKAGES:
        libraries = [
            f"{folder}/lib",
            f"{os.path.dirname(folder)}/nvidia/cu{cuda}/lib",
            os.environ.get("LD_LIBRARY_PATH"),
        ]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))


def main() -> None:
    _use_pytorch()
    os.environ.setdefault("LOCKSTEP_PYTHON", sys.executable)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    program = os.path.join(PREFIX, "bin", "lockstep")
    os.execv(program, [program, *sys.argv[1:]])
