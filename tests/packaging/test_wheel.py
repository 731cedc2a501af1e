"""The wheel of build/dist, in fresh virtual environments. `./run test wheel` runs this."""

import importlib.metadata
import os
import re
import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from jobs import run, succeed
from tiny_jobs import JOBS, assert_learns

ROOT = Path(__file__).resolve().parents[2]
(WHEEL,) = (ROOT / "build/dist").glob("*.whl")
OUR_PACKAGES = Path(sysconfig.get_path("purelib"))
RELEASE = torch.__version__.partition("+")[0]

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch):
    for name in ("LOCKSTEP_PYTHON", "PYTHONPATH", "CONDA_PREFIX", "LD_LIBRARY_PATH", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", "/nonexistent")


def install(folder, *arguments):
    """Into a new environment, whose site-packages it returns."""
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-index"]
    succeed([*pip, *arguments], {"PYTHONPATH": ""})
    return next(folder.glob("lib/*/site-packages"))


def link_requirements(distribution, extras, packages, seen):
    """Links what pip would download for it from this Python's packages, and nothing else."""
    for requirement in map(Requirement, distribution.requires or []):
        is_needed = not requirement.marker or any(requirement.marker.evaluate({"extra": it}) for it in ["", *extras])
        if is_needed and requirement not in seen:
            seen.add(requirement)
            needed = importlib.metadata.distribution(requirement.name)
            assert requirement.specifier.contains(needed.version)
            for name in {file.parts[0] for file in needed.files} - {"..", "__pycache__", *os.listdir(packages)}:
                (packages / name).symlink_to(OUR_PACKAGES / name)
            link_requirements(needed, requirement.extras, packages, seen)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """As after `pip install 'WHEEL[images,text]'`."""
    folder = tmp_path_factory.mktemp("a venv")
    packages = install(folder, "--no-deps", WHEEL)
    (distribution,) = importlib.metadata.distributions(path=[str(packages)])
    link_requirements(distribution, ["images", "text"], packages, set())
    return folder


@pytest.fixture(scope="module")
def without_pytorch(tmp_path_factory):
    """The command of an environment that has only the wheel."""
    folder = tmp_path_factory.mktemp("venv")
    install(folder, "--no-deps", WHEEL)
    return folder / "bin/lockstep"


def test_it_suits_any_python_and_holds_nothing_of_pytorch_or_of_this_machine():
    glibc = re.fullmatch(r"lockstep_torch-[\d.]+-py3-none-manylinux_2_(\d+)_\w+\.whl", WHEEL.name)[1]
    assert int(glibc) <= 36  # Debian 12's.
    with zipfile.ZipFile(WHEEL) as wheel:
        names = wheel.namelist()
        assert not [name for name in names if re.search(r"/lib(torch|c10|cud|nv|gomp|stdc|gcc|mpi)", name)]
        assert f"Requires-Dist: torch=={RELEASE}" in wheel.read(*(it for it in names if "/METADATA" in it)).decode()
        own_folders = re.compile(f"{re.escape(sys.prefix)}|{re.escape(str(ROOT))}/(build|core|distributed)/".encode())
        assert not [name for name in names if own_folders.search(wheel.read(name))]
    for library in ("curl", "ssl", "archive", "jpeg", "png", "webp", "spdlog", "yaml-cpp", "cli11", "nlohmann"):
        assert any(re.search(f"/licenses/[^/]*{library}[^/]*/.", name) for name in names), library


def test_it_takes_only_the_c_and_cpp_runtimes_from_the_system(environment):
    (prefix,) = environment.glob("lib/*/site-packages/lockstep_torch")
    for file in [*prefix.glob("bin/*"), *prefix.glob("lib/*.so")]:
        listing = succeed([shutil.which("ldd", path=os.defpath), file]).output
        outside = {
            name for name, path in re.findall(r"(\S+) => (.*)", listing) if not path.startswith(str(environment))
        }
        assert not [
            name for name in outside if not re.match(r"lib(c|m|dl|rt|z|util|pthread|resolv|gcc_s|stdc\+\+)\.", name)
        ]


@pytest.mark.parametrize("task", JOBS)
def test_each_task_trains_and_predicts_with_no_program_on_the_path(environment, task, tmp_path):
    assert_learns(task, tmp_path, [environment / "bin/lockstep"])


def test_a_missing_pytorch_is_named_with_the_line_that_installs_it(without_pytorch):
    job = run([without_pytorch, "doctor"])
    assert job.status == 1
    assert re.fullmatch(
        rf"lockstep: PyTorch is not installed.*\n.*python -m pip install torch=={RELEASE}\n", job.output
    )


@pytest.mark.parametrize(
    ("version", "cuda", "complaint"),
    [("2.10.0+cpu", None, f"built for PyTorch {RELEASE}, but .* is 2.10.0"), (RELEASE, "12.8", "is for CUDA 12.8")],
)
def test_another_pytorch_is_refused(without_pytorch, tmp_path, version, cuda, complaint):
    if cuda and not torch.version.cuda:
        pytest.skip("this wheel was built without CUDA")
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise SystemExit('imported')")
    (tmp_path / "torch/version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}")
    job = run([without_pytorch, "doctor"], {"PYTHONPATH": tmp_path})
    assert job.status == 1
    assert re.search(f"{complaint}.*\n.*pip install .*torch=={RELEASE}", job.output)


def test_pytorch_may_be_among_other_packages(without_pytorch):
    output = succeed(
        [without_pytorch, "launch", "-n", 2, without_pytorch, "doctor"], {"PYTHONPATH": OUR_PACKAGES}
    ).output
    assert "all-reduce" in output.lower()
    assert (f"nccl (CUDA {torch.version.cuda}" in output) == bool(torch.version.cuda)


def test_pytorch_may_lack_cuda(without_pytorch, tmp_path):
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "nvidia").symlink_to(OUR_PACKAGES / "nvidia")  # The CPU's library of a CUDA build needs its runtime.
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text(f"__version__ = '{RELEASE}+cpu'\ncuda = None")
    for name in ("libc10.so", "libtorch_cpu.so", "libgomp.so.1"):
        (tmp_path / "torch/lib" / name).symlink_to(OUR_PACKAGES / "torch/lib" / name)
    output = succeed([without_pytorch, "doctor"], {"PYTHONPATH": tmp_path}).output
    assert "all-reduce" in output.lower()
    assert not re.search("nccl \\(|warning", output)


@pytest.mark.skipif(not shutil.which("g++", path=os.defpath), reason="the system has no compiler")
def test_the_starter_builds_with_the_systems_compiler_and_none_of_its_libraries(environment, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    tools = f"{Path(sys.executable).parent}:{os.defpath}"
    cmake, ninja = (shutil.which(name, path=tools) for name in ("cmake", "ninja"))
    prefix = succeed([environment / "bin/python", "-m", "lockstep_torch"]).output.strip()
    settings = [
        f"-DCMAKE_PREFIX_PATH={prefix}",
        f"-DCMAKE_MAKE_PROGRAM={ninja}",
        "-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF",
    ]
    succeed([cmake, "-S", ROOT / "examples/starter", "-B", tmp_path, "-G", "Ninja", *settings])
    commands = succeed([cmake, "--build", tmp_path, "--verbose"], timeout=500).output
    (link,) = re.findall(r".*liblockstep\.so.*", commands)
    assert not re.search(r" -l|/usr/lib", link)
    output = succeed([environment / "bin/lockstep", "launch", "-n", 2, tmp_path / "starter"]).output
    assert float(re.search(r"Accuracy (\S+) on 2 ranks", output)[1]) > 0.95
