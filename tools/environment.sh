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

if [ ! -e "$prefix/.complete" ]; then
  mkdir -p "$cache"
  (
    flock 9
    [ -e "$prefix/.complete" ] && exit
    rm -rf "$prefix"
    "create_$route"
    touch "$prefix/.complete"
  ) 9>"$prefix.lock" >&2
fi

export PATH="$prefix/bin:$PATH"
export CMAKE_PREFIX_PATH="$prefix${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}"
export COSTEP_CACHE="$cache"
if command -v ccache >/dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache
  export CCACHE_DIR="${CCACHE_DIR:-$cache/ccache}" CCACHE_BASEDIR="$PWD"
  export CCACHE_NOHASHDIR=1 CCACHE_DEPEND=1
fi
