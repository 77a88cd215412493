#!/usr/bin/env bash
# Usage: check-old-runtime.sh PYTHON RELEASE_BUILD_DIRECTORY WHEEL
# Runs the wheel beside PYTHON's PyTorch on the oldest libraries that manylinux_2_28 allows: the
# glibc that the release was linked with, and the C++ runtime of GCC 7.
set -euo pipefail
python=$1
build=$(realpath "$2")
wheel=$3
scripts=$(dirname "$0")

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The system's Python needs a newer glibc.
version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
"$scripts/install-conda-packages.sh" "$scratch/python" "python=$version"
"$scripts/install-conda-packages.sh" "$scratch/runtime" libstdcxx-ng=7
"$python" -m zipfile --extract "$wheel" "$scratch/packages"
"$python" "$scripts/link-pytorch.py" "$scratch/packages"

glibc=$(echo "$build"/tools/*/sysroot/lib64)
env -u ATTENTILE_LIBRARY PYTHONPATH="$scratch/packages" LD_PRELOAD="$scratch/runtime/lib/libstdc++.so.6" \
  "$glibc/ld-2.28.so" --library-path "$glibc:$scratch/python/lib" "$scratch/python/bin/python" - << 'PYTHON'
import os
from pathlib import Path

import torch

import attentile

assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"
runtimes = {word for word in Path("/proc/self/maps").read_text().split() if "libstdc++" in word}
assert {Path(each).name for each in runtimes} == {"libstdc++.so.6.0.24"}, runtimes

q, k, v = torch.randn(3, 2, 4, 50, 16)
torch.testing.assert_close(attentile.attention(q, k, v), (q @ k.mT / 4).softmax(-1) @ v)
try:
    attentile.attention(q, k[..., :8], v)  # PyTorch catches what the binding throws
except ValueError as error:
    print("The wheel computes, and raises errors, on glibc 2.28:", error)
else:
    raise AssertionError("a bad call raised nothing")
PYTHON
