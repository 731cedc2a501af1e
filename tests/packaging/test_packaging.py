"""Lockstep as a dependency of a project outside the checkout."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from jobs import run, succeed

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(shutil.which("lockstep")).resolve().parent.parent
CACHE = dict(re.findall(r"^(\w+):\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE))


def configure_command(source, build, *settings, prefix=""):
    """With the tools and the LibTorch of the build under test."""
    names = ["CMAKE_CXX_COMPILER", "CMAKE_CXX_COMPILER_LAUNCHER", "LOCKSTEP_PYTORCH", "LOCKSTEP_WITH_CUDA"]
    inherited = [f"-D{name}={CACHE[name]}" for name in names if CACHE.get(name)]
    prefixes = f"-DCMAKE_PREFIX_PATH={prefix};{CACHE.get('CMAKE_PREFIX_PATH', '')}"
    return ["cmake", "-S", source, "-B", build, "-G", CACHE["CMAKE_GENERATOR"], *inherited, prefixes, *settings]


def build_starter(folder, *settings, prefix="", more_cmake=""):
    source = shutil.copytree(ROOT / "examples/starter", folder / "my project")
    with (source / "CMakeLists.txt").open("a") as lists:
        lists.write(more_cmake)
    build = source / "build"
    succeed(configure_command(source, build, *settings, prefix=prefix))
    jobs = len(os.sched_getaffinity(0))
    succeed(["cmake", "--build", build, "--parallel", jobs], {"CCACHE_BASEDIR": folder}, timeout=800)
    return build


def assert_trains_on_two_ranks(launcher, build):
    output = succeed([launcher, "launch", "-n", 2, build / "starter"]).output
    assert float(re.search(r"Accuracy (\S+) on 2 ranks", output)[1]) > 0.95


def names_the_checkout(file):
    return re.search(rf"""(^|[\s"';=:]|-I){re.escape(str(ROOT))}\b""", file.read_text())


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The archive, unpacked in one place and then moved to another."""
    folder = tmp_path_factory.mktemp("package")
    succeed(["cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder])
    (archive,) = folder.glob("*.tar.gz")
    (folder / "unpacked").mkdir()
    succeed(["cmake", "-E", "tar", "xf", archive], cwd=folder / "unpacked")
    (prefix,) = (folder / "unpacked").iterdir()
    return prefix.rename(folder / "moved prefix")


def test_the_starter_builds_against_the_archive(installed, tmp_path):
    for file in installed.rglob("*.cmake"):
        assert not names_the_checkout(file), file
    released = shutil.copytree(ROOT / "tests/compatibility", tmp_path / "released") / "released_program.cpp"
    more = f'add_executable(released "{released}")\ntarget_link_libraries(released PRIVATE lockstep::lockstep)\n'
    build = build_starter(tmp_path, "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", prefix=installed, more_cmake=more)
    assert not (installed / "include/lockstep/distributed/backends").exists()
    assert (installed / "share/lockstep/python/lockstep_export/__init__.py").exists()
    assert not names_the_checkout(build / "compile_commands.json")
    assert_trains_on_two_ranks(installed / "bin/lockstep", build)
    assert "all-reduce" in succeed([installed / "bin/lockstep", "doctor"]).output.lower()


def test_the_installed_command_finds_its_python_packages(installed, tmp_path):
    (tmp_path / "texts.csv").write_text("text,label\n")
    job = ["task=text-classification", "model=unused", "data=texts.csv", "out=run"]
    variables = {"PYTHONPATH": "", "LOCKSTEP_PYTHON": sys.executable}
    assert "no labelled text" in run([installed / "bin/lockstep", "train", *job], variables, cwd=tmp_path).output


@pytest.mark.alone
@pytest.mark.timeout(850)
def test_the_starter_builds_lockstep_from_git_with_the_optional_parts_off(tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".*", "build", "runs", "__pycache__"))
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "--initial-branch", "main"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        succeed([*git, *command])
    settings = [f"-DLOCKSTEP_WITH_{part}=OFF" for part in ("MPI", "CURL", "KERNELS", "IMAGES", "ARCHIVES")]
    settings.append(f"-DLOCKSTEP_GIT_URL={repository.as_uri()}")
    probe = 'file(GENERATE OUTPUT launcher CONTENT "$<TARGET_FILE:lockstep::cli>")\n'
    build = build_starter(tmp_path, *settings, "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", more_cmake=probe)

    launcher = Path((build / "launcher").read_text())
    assert_trains_on_two_ranks(launcher, build)
    assert {program.name for program in launcher.parent.iterdir()} == {"lockstep", "lockstep-tools"}
    assert "LOCKSTEP_WITH_MPI" in run([build / "starter", "--backend", "mpi"]).output
    assert "LOCKSTEP_WITH_KERNELS" in succeed([build / "starter"], {"LOCKSTEP_OPERATORS": "avx2"}).output
    assert "CMAKE_BUILD_TYPE:STRING=\n" in (build / "CMakeCache.txt").read_text()
    (command,) = re.findall(r'"command": (.*starter\.dir/main\.cpp.*)', (build / "compile_commands.json").read_text())
    assert not re.findall(r" -(?:W|O|f|m)\S*", re.sub(r" -f(?:module|deps)\S*", "", command))


def pretend_libtorch(folder, version):
    folder.mkdir()
    (folder / "TorchConfig.cmake").write_text("add_library(torch INTERFACE IMPORTED)\n")
    (folder / "TorchConfigVersion.cmake").write_text(f"set(PACKAGE_VERSION {version})\n")
    return [f"-DTorch_DIR={folder}", "-DLOCKSTEP_PYTORCH="]


def refusal_of(command):
    job = run(command)
    assert job.status != 0
    return " ".join(job.output.split())


def test_a_libtorch_that_is_too_old_is_refused(tmp_path):
    refusal = refusal_of(configure_command(ROOT, tmp_path / "build", *pretend_libtorch(tmp_path / "old", "2.9.1")))
    assert re.search(r"needs LibTorch 2\.10 or later, but \S+old is 2\.9\.1", refusal)


def test_the_package_refuses_another_libtorch_than_its_own(installed, tmp_path):
    settings = pretend_libtorch(tmp_path / "other", "99.0.0")
    refusal = refusal_of(configure_command(ROOT / "examples/starter", tmp_path / "build", *settings, prefix=installed))
    assert re.search(r"was built for LibTorch 2\.\d+.*other is 99\.0\.0", refusal)
