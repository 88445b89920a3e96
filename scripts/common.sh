# Sourced by the other scripts. Leaves them in the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Installs the Debian packages that are missing, or names them if it cannot.
require_packages() {
  if ! command -v dpkg-query > /dev/null; then
    echo "Not a Debian system: install your distribution's equivalents of $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2> /dev/null)" == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}"
  if ! "${as_root[@]}" apt-get update -qq ||
    ! "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}" > /dev/null; then
    echo "These packages are missing. As root, run: apt-get install ${missing[*]}" >&2
    exit 1
  fi
}

require_build_packages() {
  require_packages g++ cmake ninja-build ccache libboost-dev libtbb-dev libxxhash-dev \
    nlohmann-json3-dev libcli11-dev libjs-chart.js python3-dev python3-venv
}

# Puts the Python package of a CMake build in its site/, for PYTHONPATH. It needs no pip.
install_package() {
  rm -rf "$1/site" &&
    cmake --install "$1" --component python --prefix "$1/site" > /dev/null &&
    cp -r python/ebbtide "$1/site" &&
    mkdir -p "$1/site/ebbtide-0.dist-info" &&
    printf 'Name: ebbtide\nVersion: 0\n' > "$1/site/ebbtide-0.dist-info/METADATA"
}

# Where scripts/setup installs and builds.
venv=.venv build=build/main
use_oldest() { venv=build/oldest-torch build=build/oldest; }

# A file that includes torch takes up to 2 GiB to compile.
jobs=$(awk -v cores="$(nproc)" \
  '/MemAvailable/ { n = int($2 / 2097152); print (n < 1 ? 1 : n < cores ? n : cores) }' /proc/meminfo)
export CMAKE_BUILD_PARALLEL_LEVEL="${CMAKE_BUILD_PARALLEL_LEVEL:-$jobs}"
export CCACHE_BASEDIR="$PWD"
# The name that pip's build uses too, so that all builds share ccache's entries.
! command -v g++ > /dev/null || export CXX="${CXX:-g++}"
