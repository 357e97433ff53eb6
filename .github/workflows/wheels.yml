# Builds the wheels for each tag, and tries each in a fresh environment.
name: wheels
on:
  push:
    tags: ["*"]
permissions:
  contents: read
jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: cuda
          create-args: --channel conda-forge cuda-nvcc=12.9 cuda-cudart-dev=12.9
      - run: scripts/build-wheels ${{ matrix.python }}
        shell: bash -el {0}
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}-${{ matrix.python }}
          path: build/wheelhouse/*.whl
          if-no-files-found: error
