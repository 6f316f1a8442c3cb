"""Builds a llama.cpp tree with CMake and Ninja."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision.cache import INSTALL_EXTRA, locked, remove
from pytest_rig.provision.progress import Report, progress

_SERVER = "llama-server"
_OPTIONAL_TARGETS = (("ggml-rpc-server", "rpc-server"), ("llama-bench",), ("llama-perplexity",), ("llama-fit-params",))
"""Each tool under its names, newest first. A tree that has none of them is built without it."""

_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_RPC=ON",
    # The programs find their libraries beside themselves, so the folder can be copied anywhere.
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    "-DCMAKE_INSTALL_RPATH=$ORIGIN",
    "-DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON",
    # These download, or need libraries that a fresh machine lacks.
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_CURL=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
)
QUICK = (
    "-DCMAKE_C_FLAGS_RELEASE=-O0 -DNDEBUG",
    "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG",
    f"-DCMAKE_PROJECT_INCLUDE={Path(__file__).with_name('quick.cmake')}",
    "-DLLAMA_ALL_WARNINGS=OFF",
)
"""The CMake options of a quick build, which optimises only the code in which a running server spends its time."""
_STAMP = "pytest-rig-build.json"
"""The file that marks a build folder as ours, and holds the settings with which it was last configured."""
_NINJA_STEP = re.compile(r"\[(?P<done>\d+)/(?P<total>\d+)\] ")


class BuildError(InputError):
    """This tree does not configure or compile. A machine that can build nothing raises a plain InputError."""

    def __init__(self, problem: str, log: Path) -> None:
        self.log = log
        lines = log.read_text(errors="replace").splitlines()
        messages = [line for line in lines if line and not _NINJA_STEP.match(line)]
        excerpt = [f"    {line[:200]}" for line in messages[-20:]]
        super().__init__("\n".join([problem, *excerpt, f"The whole log is {log}"]))


def build(
    source: Path,
    build_dir: Path,
    cmake_options: Sequence[str] = (),
    *,
    extra_targets: Sequence[str] = (),
    optional_targets: Sequence[str] = (),
) -> Path:
    """Make a Release build of the server, the RPC worker and the tools, and return their folder.

    The tree must have the `extra_targets`; of the `optional_targets`, those that it has are built.
    Calling it again compiles only what changed. The folder then holds nothing from an earlier state of the tree.
    """
    source = source.resolve()
    build_dir = build_dir.resolve()
    if not (source / "CMakeLists.txt").is_file():
        raise InputError(f"{source} has no CMakeLists.txt; give the top folder of a llama.cpp tree")
    cmake, ninja = toolchain(cmake_options)
    binaries = build_dir / "bin"
    log = build_dir / "build.log"
    server_is_an_example = (source / "examples/server").is_dir()  # as in old trees
    configure = [
        *(cmake, "-S", str(source), "-B", str(build_dir), "-G", "Ninja", "--no-warn-unused-cli"),
        f"-DCMAKE_MAKE_PROGRAM={ninja}",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={binaries}",
        f"-DLLAMA_BUILD_EXAMPLES={'ON' if server_is_an_example else 'OFF'}",
        *_OPTIONS,
        *cmake_options,
    ]
    with locked(build_dir), progress("Building llama.cpp") as report:
        _prepare_build_dir(build_dir, [str(source), *cmake_options])
        remove(binaries)
        remove(log)
        if not _run(configure, log, report):
            raise BuildError(f"CMake cannot configure {source}", log)
        targets = [*_available_targets(ninja, build_dir, optional_targets), *extra_targets]
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
        if not _run([ninja, "-C", str(build_dir), "-j", jobs, "--", *targets], log, report):
            raise BuildError(f"{source} does not build", log)
        if not any((binaries / name).is_file() for name in (_SERVER, f"{_SERVER}.exe")):
            raise BuildError(f"the build of {source} left no {_SERVER} in {binaries}", log)
    return binaries


def toolchain(cmake_options: Sequence[str] = ()) -> tuple[str, str]:
    """The paths of cmake and ninja. Raises InputError if either is missing, or a C or a C++ compiler."""
    _require_compiler("C", "CC", ["cc", "gcc", "clang"], cmake_options)
    _require_compiler("CXX", "CXX", ["c++", "g++", "clang++"], cmake_options)
    return _find_tool("cmake"), _find_tool("ninja")


def _require_compiler(language: str, variable: str, usual_names: list[str], cmake_options: Sequence[str]) -> None:
    """Raise InputError unless CMake will find a compiler for `language`: by an option, a variable or a usual name."""
    chooses_compiler = re.compile(f"CMAKE_{language}_COMPILER[:=]|(?i:toolchain)")
    if any(chooses_compiler.search(option) for option in cmake_options):
        return
    command = os.environ.get(variable, "").split()  # it may have arguments, as in "ccache gcc"
    names = [command[0]] if command else usual_names
    if not any(shutil.which(name) for name in names):
        raise InputError(
            f"building llama.cpp needs a C and a C++ compiler, and there is no {' or '.join(names)}; "
            f"install them (Debian and Ubuntu: apt install build-essential) or set {variable}"
        )


def _find_tool(name: str) -> str:
    """The path of a build tool. Raises InputError if there is none."""
    # Our environment's scripts come first: it need not be activated, and the system's CMake may be too old.
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), *os.get_exec_path()]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found:
        return found
    raise InputError(f"building llama.cpp needs {name}; {INSTALL_EXTRA}")


def _prepare_build_dir(build_dir: Path, settings: list[str]) -> None:
    """Make the build folder, and have CMake forget its options if `settings` differ from those of the last build.

    Raises InputError for a folder that holds files and is not ours.
    """
    stamp = build_dir / _STAMP
    wanted = json.dumps(settings)
    build_dir.mkdir(exist_ok=True)
    if not stamp.exists():
        if any(build_dir.iterdir()):
            raise InputError(f"{build_dir} holds files that pytest-rig did not make; choose an empty build folder")
    elif stamp.read_text() != wanted:
        remove(build_dir / "CMakeCache.txt")
    stamp.write_text(wanted)


def _available_targets(ninja: str, build_dir: Path, more: Sequence[str]) -> list[str]:
    """The targets to build in a configured folder: the server, and each of the optional tools that the tree has."""
    listing = subprocess.run([ninja, "-C", build_dir, "-t", "targets", "all"], capture_output=True, text=True).stdout
    known = {line.partition(":")[0] for line in listing.splitlines()}
    targets = [_SERVER]
    for names in _OPTIONAL_TARGETS:
        present = [name for name in names if name in known]
        if present:
            targets.append(present[0])
    return targets + [name for name in more if name in known and name not in targets]


def _run(argv: list[str], log: Path, report: Report) -> bool:
    """Run a command, append its output to the log, and report Ninja's progress. Returns whether it succeeded."""
    # The tree may be a stranger's pull request, and a build needs no token of GitHub's.
    env = {name: value for name, value in os.environ.items() if not re.fullmatch(r"(GH|GITHUB)_\w*TOKEN", name)}
    with (
        log.open("a", buffering=1) as file,
        subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env={**env, "NINJA_STATUS": "[%f/%t] "},
        ) as process,
    ):
        try:
            print("$", shlex.join(argv), file=file)
            for line in process.stdout or ():
                file.write(line)
                step = _NINJA_STEP.match(line)
                if step:
                    report(int(step["done"]), int(step["total"]))
        except BaseException:
            process.terminate()  # Ninja passes this on to its compilers and removes their half-written output
            process.wait()
            raise
    return process.returncode == 0
