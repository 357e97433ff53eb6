# Builds the wheels for each tag, and tries each in a fresh environment.
name: wheels
on:
  push:
    tags: ["*"]
permissions:
  contents: read
jobs:
  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: cuda
          create-args: --channel conda-forge cuda-nvcc=12.9 cuda-cudart-dev=12.9
      - run: scripts/build-wheels
        shell: bash -el {0}
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: build/wheelhouse/*.whl
          if-no-files-found: error
