#!/usr/bin/env bash
# Usage: build-release.sh BUILD_DIRECTORY OUTPUT_DIRECTORY
# Builds the sdist, and from it the wheel. The wheel is built with CUDA 12.9, which every driver
# from CUDA 12.0 on can run, against the C library of manylinux_2_28.
set -euo pipefail
build=$(realpath -m "$1")
output=$(realpath -m "$2")
cd "$(dirname "$0")/.."

most_bytes=60000000
machine=$(uname -m)
tools=$build/tools
platform=linux-${machine#x86_}
[[ -x $tools/bin/nvcc ]] || scripts/install-conda-packages.sh "$tools" \
  cuda-nvcc-impl=12.9 "gxx_$platform=12" "sysroot_$platform=2.28"

export CXX=$tools/bin/$machine-conda-linux-gnu-g++ CUDACXX=$tools/bin/nvcc
export ATTENTILE_CUDA=ON ATTENTILE_CUDA_CARDS=all
# A conda environment's own flags must not leak in, and without these specs conda's GCC would write
# its folder into the libraries' search path.
export CXXFLAGS= CUDAFLAGS= LDFLAGS=-specs=builtin.specs
# The sdist is unpacked into a new folder each time. With relative paths, ccache does not notice.
export TMPDIR=$build/scratch CCACHE_BASEDIR=$build/scratch SKBUILD_BUILD_DIR=build/wheel

rm -rf "$TMPDIR" "$output"/attentile-*
mkdir -p "$TMPDIR" "$output"
python -m build --outdir "$TMPDIR/dist"
auditwheel repair --plat "manylinux_2_28_$machine" --only-plat --wheel-dir "$output" "$TMPDIR"/dist/*.whl
mv "$TMPDIR"/dist/*.tar.gz "$output"

bytes=$(stat --format=%s "$output"/attentile-*.whl)
if ((bytes > most_bytes)); then
  echo "The wheel has $bytes bytes; the limit is $most_bytes." >&2
  exit 1
fi
ls -l "$output"/attentile-*
