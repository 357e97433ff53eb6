# shellcheck shell=bash
# What the GPU tests need from NVIDIA besides the toolkit. Source packages.sh first.

# Installs under build/ the headers of NVSHMEM and NVML, and the disassembler. Without nvcc, nothing
# would use them.
require_nvidia_packages() {
  local folder=build/site-packages packages=(nvidia-nvshmem-cu13==3.4.5 nvidia-nvml-dev==13.5.79
    nvidia-cuda-cuobjdump==13.5.76 nvidia-cuda-nvdisasm==13.5.76)
  command -v nvcc >/dev/null || [[ -x /usr/local/cuda/bin/nvcc ]] || return 0
  [[ ! -x $folder/nvidia/cu13/bin/nvdisasm ]] || return 0

  python3 -m pip --version >/dev/null 2>&1 || require_packages python3-pip
  echo "Installing with pip into $folder: ${packages[*]}" >&2
  python3 -m pip install --quiet --no-deps --upgrade --target "$folder" "${packages[@]}" >&2
}
