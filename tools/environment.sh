# Creates the development environment if it is missing, and enters it.
# Sourced by ./dev from the repository root. Progress goes to standard error.

cache="${COSTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/costep}"

say() { echo "dev: $*" >&2; }

# need PROGRAM PACKAGE: stops unless PROGRAM is installed.
need() {
  command -v "$1" >/dev/null && return
  say "$1 is missing. Install it with: sudo apt install $2"
  exit 1
}

create_conda() {
  say "creating a conda-forge environment in $prefix (about a minute)"
  "$conda" env create --yes --prefix "$prefix" --file environment.yml
}

create_venv() {
  need python3 python3
  need c++ g++
  say "creating a virtual environment in $prefix (a few minutes)"
  python3 -m venv "$prefix" || need python3-venv python3-venv
  python3 -c 'import os, sysconfig
assert os.path.exists(sysconfig.get_path("include") + "/Python.h")' \
    2>/dev/null || need Python.h python3-dev
  "$prefix/bin/pip" install --requirement tools/requirements.txt
}

conda=
if [ "${COSTEP_ENV:-}" != venv ]; then
  conda=$(command -v micromamba mamba conda | head -n 1 || true)
fi
if [ -n "$conda" ]; then
  route=conda recipe=environment.yml
else
  route=venv recipe=tools/requirements.txt
fi
prefix="$cache/env-$(sha256sum "$recipe" | cut -c 1-12)"

# once FOLDER COMMAND: runs COMMAND to fill FOLDER, unless that has been done.
once() {
  [ -e "$1/.complete" ] && return
  mkdir -p "$cache"
  (
    flock 9
    [ -e "$1/.complete" ] && exit
    rm -rf "$1"
    "$2"
    touch "$1/.complete"
  ) 9>"$1.lock" >&2
}
once "$prefix" "create_$route"

# The packages that only some tasks need lie apart, so the demo does not wait for them.
extras="$prefix-extras-$(sha256sum tools/extras.txt | cut -c 1-12)"

create_extras() {
  say "installing the frameworks and MkDocs in $extras (about a minute)"
  "$prefix/bin/python" -m venv --without-pip "$extras"
  # pip then finds PyTorch, and changes nothing of the environment's.
  "$prefix/bin/python" -c 'import site; print(site.getsitepackages()[0])' \
    >"$(echo "$extras"/lib/python3.*/site-packages)/environment.pth"
  "$extras/bin/python" -m pip install --quiet --requirement tools/extras.txt
}

# with_extras: installs them if they are missing, and puts them on Python's path.
with_extras() {
  once "$extras" create_extras
  PYTHONPATH+=":$(echo "$extras"/lib/python3.*/site-packages)"
}

export PATH="$prefix/bin:$PATH"
export CMAKE_PREFIX_PATH="$prefix${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}"
export COSTEP_CACHE="$cache"
if command -v ccache >/dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache
  export CCACHE_DIR="${CCACHE_DIR:-$cache/ccache}" CCACHE_BASEDIR="$PWD"
  export CCACHE_NOHASHDIR=1 CCACHE_DEPEND=1
fi
