# shellcheck shell=bash
# What the GPU tests need from NVIDIA besides the toolkit. Source packages.sh first.

# Installs NVSHMEM under build/, for its headers. Without nvcc, nothing would use them.
require_nvshmem() {
  local package=nvidia-nvshmem-cu13==3.4.5 folder=build/site-packages
  command -v nvcc >/dev/null || [[ -x /usr/local/cuda/bin/nvcc ]] || return 0
  [[ ! -f $folder/nvidia/nvshmem/include/nvshmem_host.h ]] || return 0

  python3 -m pip --version >/dev/null 2>&1 || require_packages python3-pip
  echo "Installing with pip into $folder: $package" >&2
  python3 -m pip install --no-deps --target "$folder" "$package" >&2
}
