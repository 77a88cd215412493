#!/usr/bin/env bash
# Usage: check-python-install.sh PYTHON WHEEL
# Installs the wheel, and then the last commit from a git URL for the CPU alone. Each goes into
# a new environment that has nothing but PYTHON's PyTorch, and runs outside the checkout.
set -euo pipefail
python=$1
wheel=$(realpath "$2")
checkout=$(realpath "$(dirname "$0")/..")

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset ATTENTILE_LIBRARY PYTHONPATH

# Usage: install_and_run NAME REQUIREMENT
install_and_run() {
  echo "Installing from the $1"
  "$python" -m venv --without-pip "$1"
  "$python" "$checkout/scripts/link-pytorch.py" "$1"/lib/python*/site-packages
  "$python" -m pip --disable-pip-version-check --python "$1/bin/python" install --quiet "$2"
  "$1/bin/python" - "$scratch/$1" << 'PYTHON'
import sys
from pathlib import Path

import torch

import attentile

package = Path(attentile.__file__).parent
assert package.is_relative_to(sys.argv[1]), f"imported another copy, {package}"
assert (package / "include/attentile/attentile.h").is_file()
assert (package / "py.typed").is_file()
assert (package / "libattentile_jax.so").is_file()
assert (package.with_name("attentile_jax") / "py.typed").is_file()

q, k, v = (torch.randn(2, 4, 50, 16, dtype=torch.float64, requires_grad=True) for _ in "qkv")
results = attentile.attention(q, k, v), (q @ k.mT / 4).softmax(-1) @ v
torch.testing.assert_close(*results)
torch.testing.assert_close(*(torch.autograd.grad(out.sum(), (q, k, v)) for out in results))
PYTHON
  "$1/bin/python" -m attentile info | tee "$1.txt"
  "$1/bin/python" -m attentile demo
}

install_and_run wheel "$wheel"

if [[ ! -e $checkout/.git ]]; then
  echo "Skipped the install from a git URL: $checkout is not a git checkout"
  exit 0
fi
# With the tested wheel's options and relative paths, so that ccache has most of the objects.
export TMPDIR=$scratch CCACHE_BASEDIR=$scratch SKBUILD_BUILD_DIR=build/wheel
export CMAKE_ARGS=-DATTENTILE_WERROR=ON ATTENTILE_CUDA=OFF
install_and_run repository "git+file://$checkout"
grep -q 'CPU only' repository.txt
