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
# shellcheck disable=SC2034
trainer_packages=(accelerate==1.16.0 lightning==2.6.6 deepspeed==0.20.4 torchft==0.2.0 'opentelemetry-sdk==1.39.*')

# require_environment NAME PYTHON_VERSION [UV_ARGUMENTS...]: a separate environment, for packages that
# conflict with those in $venv. It is in $environments/NAME, with a Python from conda-forge.
environments=$PWD/build/environments
require_environment() {
  local prefix=$environments/$1
  [[ -x $prefix/bin/python ]] ||
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "python=$2" >&2
  [[ -x $venv/bin/uv ]] || require_venv uv
  (($# == 2)) || "$venv/bin/uv" pip install --quiet --python "$prefix/bin/python" "${@:3}"
}
