name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      # What nvcc 12 compiles runs on the drivers for both CUDA 12 and 13.
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/install_nvcc12.sh "$RUNNER_TEMP/nvcc12"
      - run: pipx run cibuildwheel --output-dir dist
        env:
          CUDACXX: /host${{ runner.temp }}/nvcc12/bin/nvcc # as the build's container sees it
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz
