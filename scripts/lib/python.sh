# shellcheck shell=bash
# The scripts' own virtual environment. Source packages.sh first.

venv=$PWD/build/venv

# Creates the environment if need be, and installs the packages named. The environment also sees the
# packages of `python3`, so that an installed PyTorch of several gigabytes is not downloaded again.
require_venv() {
  if [[ ! -x $venv/bin/python ]]; then
    command -v python3 >/dev/null || require_packages python3
    python3 -c 'import ensurepip, os, sysconfig; assert os.path.exists(sysconfig.get_path("include") + "/Python.h")' \
      2>/dev/null || require_packages python3-venv python3-dev
    python3 -m venv "$venv"
    python3 -c 'import site; print(*site.getsitepackages(), sep="\n")' \
      >"$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/outer.pth"
  fi
  (($# == 0)) || "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@" >&2
}

# shellcheck disable=SC2034
framework_packages=(torch==2.13.0 jax==0.10.2 expecttest transformers)
