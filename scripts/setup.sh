#!/usr/bin/env bash
# Usage: scripts/setup.sh [EXTRA...]
# Leaves .venv/bin/moebox, with the named extras of pyproject.toml. Each step is stamped with a digest of its inputs
# once it has finished, so a run repeats only what has changed or was cut short.
set -euo pipefail
cd -P "$(dirname "$0")/.."

source scripts/messages.sh
source scripts/reach.sh
source scripts/torch.sh

VENV=$PWD/.venv
STAMPS=$VENV/stamps

# Usage: install_command APT_PACKAGES DNF_PACKAGES ZYPPER_PACKAGES PACMAN_PACKAGES
install_command() {
  local sudo='sudo ' family
  ((EUID)) || sudo=
  # shellcheck source=/dev/null
  family=$(. /etc/os-release 2>/dev/null && echo "${ID:-} ${ID_LIKE:-}") || true
  case $family in
    *fedora* | *rhel*) echo "${sudo}dnf install $2" ;;
    *suse*) echo "${sudo}zypper install $3" ;;
    *arch*) echo "${sudo}pacman -S $4" ;;
    *debian* | *ubuntu*) echo "${sudo}apt-get update && ${sudo}apt-get install $1" ;;
    *) echo "your distribution's equivalent of apt-get install $1" ;;
  esac
}

# Prints a Python that can make the environment and build the extension, or names what the best one lacks.
find_python() {
  local candidates=(python3 python3.{14,13,12,11}) candidate version lacks problem=
  [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    version=$("$candidate" -c 'import sys; print(sys.version_info[1])' 2>/dev/null) || continue
    ((version >= 11)) || continue
    if ! "$candidate" -c 'import ensurepip, venv' 2>/dev/null; then
      lacks='its venv module'
    elif [[ ! -f $("$candidate" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]]; then
      lacks='its C headers'
    else
      echo "$candidate"
      return
    fi
    : "${problem:="Python 3.$version ($candidate) lacks $lacks. Run: $(install_command \
      "python3.$version-venv python3.$version-dev" "python3.$version-devel" "python3$version-devel" python)"}"
  done
  [[ -z $problem ]] || fail "$problem"
  fail "Python 3.11 or newer was not found (tried: ${candidates[*]}). Run: $(install_command \
    'python3 python3-venv python3-dev' python3.12-devel python311-devel python)
If that gives an older Python, install a newer one and name it: make setup PYTHON=/path/to/python3.12"
}

find_compiler() {
  local candidates=(c++ g++ clang++) candidate program=$'#include <bit>\nint i = std::bit_cast<int>(1.0f);'
  [[ -z ${CXX:-} ]] || candidates=("$CXX")
  for candidate in "${candidates[@]}"; do
    # Unquoted, because CXX may hold a launcher or flags, as in "ccache g++".
    if $candidate -std=c++20 -fsyntax-only -x c++ - 2>/dev/null <<<"$program"; then
      echo "$candidate"
      return
    fi
  done
  fail "a C++20 compiler (GCC 11, Clang 14 or newer) was not found (tried: ${candidates[*]}). Run: $(install_command \
    g++ gcc-c++ gcc-c++ gcc)
If that gives an older compiler, install a newer one and name it: make setup CXX=g++-12"
}

# An environment holds absolute paths, so one that was moved is as broken as one that was half made.
venv_works() { grep -qsF "$VENV/bin/python" "$VENV/bin/pip" && "$VENV/bin/python" -c 'import pip' 2>/dev/null; }

# pip reports a mirror that is down as a package that does not exist.
name_unreachable() {
  local proxy=${https_proxy:-${HTTPS_PROXY:-}} problems
  problems=$(unreachable_proxy "$proxy")
  [[ -n $problems ]] || problems=$(
    [[ -z ${PIP_INDEX_URL:-} ]] || unreachable "the package index (PIP_INDEX_URL)" "$PIP_INDEX_URL" pip/
    [[ -z ${MOEBOX_TORCH_INDEX:-} ]] || unreachable "the torch index (MOEBOX_TORCH_INDEX)" "$MOEBOX_TORCH_INDEX" torch/
  )
  echo "${problems:-its reason is above}"
}

pip_install() {
  local package
  # pip writes INSTALLER after a package's files, but takes any dist-info folder for a whole package.
  for package in "$VENV"/lib/python*/site-packages/*.dist-info; do
    [[ -f $package/INSTALLER ]] || rm -rf "$package"
  done
  PATH=$VENV/bin:$PATH "$VENV/bin/python" -m pip install --disable-pip-version-check "$@" >&2 ||
    fail "pip could not finish: $(name_unreachable).
Mend that and run this again: finished steps are kept."
}

# Usage: install_listed KEY... installs the list of requirements at that place in pyproject.toml.
install_listed() {
  "$VENV/bin/python" scripts/requirements.py "$@" >"$STAMPS/requirements.txt"
  pip_install --requirement "$STAMPS/requirements.txt"
}

# Without dependencies, because those come with Moebox's own, from pip's usual index. No GPU work goes through torch.
install_torch() {
  local index=${MOEBOX_TORCH_INDEX:-} problem
  if [[ -n $index ]]; then
    say "Installing $PINNED_TORCH from MOEBOX_TORCH_INDEX"
  elif problem=$(unreachable "the index of CPU builds" "$(torch_index cpu)" torch/) && [[ -z $problem ]]; then
    say "Installing the CPU build of $PINNED_TORCH"
    index=$(torch_index cpu)
  else
    say "${problem^}, so $PINNED_TORCH comes from pip's configured index."
    say "That may be a CUDA build of several GB. To avoid it, set MOEBOX_TORCH_INDEX to a mirror of the CPU builds."
  fi
  pip_install --no-deps ${index:+--index-url "$index"} "$PINNED_TORCH"
}

install_dependencies() {
  say "Installing dependencies"
  pip_install cmake ninja
  install_listed build-system requires
  install_listed project dependencies
}

install_extra() {
  say "Installing the $1 extra"
  [[ $1 != peer ]] || local -x SKBUILD_CMAKE_DEFINE="CMAKE_PROJECT_llama.cpp_INCLUDE=$PWD/scripts/peer.cmake"
  install_listed project optional-dependencies "$1"
}

# Prints the extra with the NVIDIA libraries that this machine's cards and driver need, if it has any.
cuda_extra() {
  local cards
  cards=$(nvidia-smi --query-gpu=compute_cap,memory.total,driver_version --format=csv,noheader,nounits 2>&1) || return 0
  source compose/parts/flavour.sh
  flavour_for_cards <<<"$cards"
}

# Without build isolation the tools keep their paths, so build/ stays valid and only changed files are compiled.
build() {
  say "Building the native extension"
  CXX=$(find_compiler)
  export CXX
  pip_install --no-deps --no-build-isolation --editable .
}

# Usage: step NAME DIGEST COMMAND...
step() {
  local stamp=$STAMPS/$1 digest=$2
  [[ -f $stamp && $(<"$stamp") == "$digest" ]] && return
  rm -f "$stamp"
  "${@:3}"
  echo "$digest" >"$stamp"
}

digest() { find "$@" -type f -not -name '*.pyc' -exec sha256sum {} + | LC_ALL=C sort | sha256sum; }

if ! venv_works; then
  # Both are looked for before anything is downloaded, so that one run names all that is missing.
  python=$(find_python) || missing=1
  (find_compiler >/dev/null) || missing=1
  [[ -z ${missing:-} ]] || exit 2
  say "Making .venv with $("$python" --version)"
  rm -rf build
  "$python" -m venv --clear "$VENV"
fi
mkdir -p "$STAMPS"
[[ -x $VENV/bin/moebox ]] || rm -f "$STAMPS/build"

project=$(digest pyproject.toml)
step torch "$PINNED_TORCH" install_torch
step dependencies "$project" install_dependencies
step build "$(digest pyproject.toml CMakeLists.txt engine/native)" build
for extra in $(cuda_extra) "$@"; do
  step "extra-$extra" "$project" install_extra "$extra"
done
