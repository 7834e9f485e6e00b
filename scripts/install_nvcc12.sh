#!/usr/bin/env bash
# Installs nvcc 12 from conda-forge as FOLDER/bin/nvcc. NVIDIA's wheels for CUDA 12 have no compiler.
#
#   scripts/install_nvcc12.sh FOLDER
set -euo pipefail
micromamba create --yes --quiet --prefix "$1" --channel conda-forge \
  cuda-nvcc-impl=12.9 cuda-cudart-static=12.9
