# shellcheck shell=bash disable=SC2034
# The Debian and Ubuntu packages that each job needs, and how to get them.

build_packages=(g++ make cmake pkg-config libhwy-dev libfmt-dev libssl-dev libcli11-dev nlohmann-json3-dev libucx-dev git ca-certificates)
mpi_packages=(libopenmpi-dev openmpi-bin libmpich-dev mpich iproute2)
slurm_packages=(slurmctld slurmd slurm-client munge)
test_packages=(ninja-build ccache spin libgtest-dev libgmock-dev librapidcheck-dev nftables "${mpi_packages[@]}")
lint_packages=(clang-format-19 clang-tidy-22 shellcheck)

# Installs the named packages that are missing. Without apt, only lists them. A package that this
# release lacks is skipped: either CMake does without it, or the step that needs it fails.
require_packages() {
  if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu. Please install your system's equivalents of: $*" >&2
    return
  fi
  local package missing=() offered=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "Please have root run: apt-get install ${missing[*]}" >&2
      return 1
    fi
    as_root=(sudo)
  fi
  echo "Installing with ${as_root[*]:+sudo }apt-get: ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq >&2 || echo "Carrying on with the package lists at hand" >&2
  for package in "${missing[@]}"; do
    if [[ $(LC_ALL=C apt-cache policy "$package") =~ Candidate:\ [0-9] ]]; then
      offered+=("$package")
    else
      echo "apt has no $package for this release. Carrying on without it" >&2
    fi
  done
  ((${#offered[@]} > 0)) || return 0
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${offered[@]}" >&2
}

# ccache tells compilers apart by name, and pip would choose a different name from CMake's.
use_compiler_cache() {
  command -v ccache >/dev/null || return 0
  export CXX=${CXX:-c++} CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$PWD
}

# build_preset PRESET [BUILD_ARGUMENTS...]: a build with the tests, and all that it needs. Source nvidia.sh too.
build_preset() {
  require_packages "${build_packages[@]}" "${test_packages[@]}"
  require_nvidia_packages
  use_compiler_cache
  cmake --preset "$1"
  cmake --build --preset "$1" --parallel "$(nproc)" "${@:2}"
}
