"""Installs costep as a user would, and trains outside the checkout.

The programs are those of the README and the tutorials. Builds lie
two folders below their sources, as the development build does, so that ccache
serves them all.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Callable
from importlib.metadata import distribution, version
from pathlib import Path

from tests.docs import pages
from tests.docs.pages import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/tutorial-*.md")]
BUILD = ["--no-build-isolation", "--no-index", "-Cbuild-dir=build/wheel"]


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    """Runs a command that sees nothing of the development build."""
    print("+", *command, flush=True)
    path = [f for f in os.get_exec_path() if not Path(f).is_relative_to(ROOT)]
    environment = {"CXX": "c++"} | os.environ | {"PATH": os.pathsep.join(path)}
    environment |= {"PYTHONPATH": "", "CCACHE_BASEDIR": str(cwd), **variables}
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True
    )
    output = result.stdout + result.stderr
    require(result.returncode == 0, f"the command failed:\n{output}")
    return result.stdout


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(f"check_install: {complaint}")


def blocks(language: str) -> list[str]:
    found = [code for page in PAGES for code in pages.programs(page, language)]
    require(found, f"the docs have no {language} block")
    return found


def train(source: str, launcher: Path, *program: Path, cwd: Path) -> None:
    """Runs a program of the docs, which starts its own ranks or is launched."""
    launch = [] if "spawn(" in source else [launcher, "-n", "2"]
    output = run("timeout", "120", *launch, *program, cwd=cwd)
    require(output.strip(), "the program printed nothing")
    print(output, end="")


def check_python(requirement: str | Path, scratch: Path) -> Path:
    """Installs into a new environment that borrows this one's PyTorch."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=scratch)
    python = scratch / "env/bin/python"
    (site,) = scratch.glob("env/lib/python3.*[0-9]/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = [python, "-m", "pip", "install", *BUILD, requirement]
    run(*install, cwd=scratch, TMPDIR=str(scratch))

    report = run(python, "-m", "costep", cwd=scratch)
    print(report, end="")
    require(str(site) in report, "another copy of costep was imported")
    (metadata,) = site.glob("costep-*.dist-info/METADATA")
    pin = "torch=={}.{}.*".format(*version("torch").split("."))
    require(f"Requires-Dist: {pin}\n" in metadata.read_text(), f"no {pin}")
    for source in blocks("python"):
        script = Path(tempfile.mkdtemp(dir=scratch), "train.py")
        script.write_text(source)
        launcher = python.with_name("costep-run")
        train(source, launcher, python, script, cwd=script.parent)
    return python


def check_cpp(
    prefix: Path | str, launcher: Path, sources: list[str], scratch: Path
) -> None:
    """Builds and runs a separate project, which may not use Python."""
    project = scratch / "project"
    project.mkdir()
    (project / "CMakeLists.txt").write_text(blocks("cmake")[0])
    (project / "train.cpp").touch()
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DPython_EXECUTABLE=false"]
    run("cmake", "-Bout", "-GNinja", *options, cwd=project)
    program = project / "out/train"
    for source in sources:
        (project / "train.cpp").write_text(source)
        run("cmake", "--build", "out", cwd=project, CCACHE_BASEDIR=str(scratch))
        require("python" not in needed_by(program), "it links to Python")
        folder = Path(tempfile.mkdtemp(dir=scratch))
        train(source, launcher, program, project / "train.cpp", cwd=folder)


def needed_by(program: Path) -> str:
    lines = run("ldd", program, cwd=program.parent).splitlines()
    return " ".join(line.split()[0] for line in lines)


def make_sdist(scratch: Path) -> Path:
    code = f"import scikit_build_core.build as b; b.build_sdist('{scratch}')"
    run(sys.executable, "-c", code, cwd=ROOT)
    return next(scratch.glob("costep-*.tar.gz"))


def wheel(scratch: Path) -> None:
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps"]
    run(*pip, *BUILD, "--wheel-dir", scratch, ".", cwd=ROOT)
    (file,) = scratch.glob("costep-*.whl")
    names = zipfile.ZipFile(file).namelist()
    require(len(names) == len(set(names)), "the wheel has a file twice")
    python = check_python(file, scratch)
    prefix = run(python, "-m", "costep", "--cmake-prefix", cwd=scratch).strip()
    # The borrowed PyTorch is not where the wheel would look for it.
    torch = distribution("torch").locate_file("torch")
    launcher = python.with_name("costep-run")
    check_cpp(f"{prefix};{torch}", launcher, blocks("cpp")[:1], scratch)


def sdist(scratch: Path) -> None:
    check_python(make_sdist(scratch), scratch)


def git(scratch: Path) -> None:
    """Installs the last commit, and not the working tree."""
    check_python(f"git+{ROOT.as_uri()}", scratch)


def cmake(scratch: Path) -> None:
    out, prefix = "build/install", scratch / "prefix"
    run("cmake", "--fresh", f"-B{out}", "-GNinja", cwd=ROOT)
    run("cmake", "--build", out, cwd=ROOT)
    run("cmake", "--install", out, "--prefix", prefix, cwd=ROOT)
    # The installed headers must be enough for every public one. nccl.h needs
    # CUDA's as well.
    public = {f.name for f in ROOT.glob("include/costep/*.h")} - {"nccl.h"}
    includes = "".join(f"#include <costep/{h}>\n" for h in sorted(public))
    sources = blocks("cpp")
    sources.append(includes + sources[0])
    check_cpp(prefix, prefix / "bin/costep-run", sources, scratch)


ROUTES: dict[str, Callable[[Path], None]] = {
    route.__name__: route for route in (wheel, sdist, git, cmake)
}


def main() -> None:
    parser = argparse.ArgumentParser("./dev check-install", description=__doc__)
    parser.add_argument("routes", nargs="*", help=f"of {', '.join(ROUTES)}")
    names = parser.parse_args().routes or list(ROUTES)
    if unknown := set(names) - set(ROUTES):
        parser.error(f"no route '{unknown.pop()}'")
    for name in names:
        with tempfile.TemporaryDirectory(prefix="costep-") as scratch:
            ROUTES[name](Path(scratch))
        print(f"check_install: {name} works\n", flush=True)


if __name__ == "__main__":
    main()
