#!/usr/bin/env bash
# Usage: check-toolchains.sh PYTHON BUILD_DIRECTORY [CHECK...]
# Builds as other machines would, with their real compilers. Only nvidia-smi is imitated.
set -euo pipefail
python=$1
build=$(realpath -m "$2")
shift 2
cd "$(dirname "$0")/.."
mkdir -p "$build"
real_path=$PATH
unset ATTENTILE_LIBRARY PYTHONPATH ATTENTILE_CUDA ATTENTILE_CUDA_CARDS CUDACXX CUDA_HOME CUDA_PATH

# Usage: imagine_machine DRIVER CAPABILITY. It has this machine's programs, but no toolkit.
imagine_machine() {
  local folder
  PATH=$real_path
  rm -rf "$build/bin"
  mkdir "$build/bin"
  while read -rd: folder; do
    [[ ! -d $folder ]] || cp --symbolic-link --no-clobber "$folder"/* "$build/bin" 2> /dev/null || true
  done <<< "$real_path:"
  rm -f "$build"/bin/{nvcc,nvidia-smi}
  printf '#!/bin/sh\n[ "$1" ] && echo %s || echo "CUDA Version: %s"\n' "$2" "$1" \
    > "$build/bin/nvidia-smi"
  chmod +x "$build/bin/nvidia-smi"
  export PATH=$build/bin ATTENTILE_TOOLKITS=$build/no-toolkits
}

# Usage: says PATTERN COMMAND... Whether the command succeeds is left to the pattern.
says() {
  local output
  output=$("${@:2}" 2>&1 | tr -s ' \n' ' ') || true
  [[ $output =~ $1 ]] || { echo "Expected \"$1\" in: $output" >&2 && return 1; }
}

configure() { cmake --fresh -S . -G Ninja -B "$build/configured"; }

old_host_compilers() {
  for version in gcc-11:g++-11 clang-14:clang++-14; do
    CC=${version%:*} CXX=${version#*:} cmake -S . -G Ninja -B "$build/${version%:*}" \
      -DATTENTILE_CUDA=OFF -DATTENTILE_WERROR=ON -DATTENTILE_TESTS=ON
    cmake --build "$build/${version%:*}"
    ctest --test-dir "$build/${version%:*}" --no-tests=error --output-on-failure
  done
}

old_nvcc() {
  for version in 12.6 12.8 12.9; do
    [[ -d $build/local/cuda-$version ]] ||
      scripts/install-conda-packages.sh "$build/local/cuda-$version" cuda-nvcc-impl=$version
  done
  imagine_machine 12.8 9.0
  for version in 12.6 12.8; do
    CUDA_HOME=$build/local/cuda-$version says "CMake Error.* is CUDA $version, which" configure
  done
  # Neither is the good one on the PATH.
  local chosen="building for sm_90,compute_80,sm_90a with [^ ]*/cuda-12.9/.*Generating done"
  CUDA_HOME=$build/local/cuda-12.9 says "$chosen" configure
  PATH=$build/local/cuda-12.8/bin:$PATH ATTENTILE_TOOLKITS=$build/local says "$chosen" configure
}

no_toolkit() {
  local venv=$build/no-toolkit
  "$python" -m venv --clear --without-pip "$venv"
  "$python" scripts/link-pytorch.py "$venv"/lib/python*/site-packages
  local install=("$python" -m pip --python "$venv/bin/python" install .)
  imagine_machine 12.4 8.6
  says "CUDA 13, too new for a driver for CUDA 12.4" "${install[@]}"
  imagine_machine 13.0 8.6
  "${install[@]}"
  says "gpu code: sm_80,compute_80 from CUDA 13.0" "$venv/bin/python" -m attentile info
}

old_driver() {
  imagine_machine 12.4 9.0
  CXX=g++-11 make demo VENV="$build/old-driver/venv" BUILD="$build/old-driver"
  says "sm_90a from CUDA 12.9 .*pytorch: [^ ]*cu12" "$build/old-driver/venv/bin/python" -m attentile info
}

(($# > 0)) || set -- old_host_compilers old_nvcc no_toolkit old_driver
for check in "$@"; do
  ("$check")
  echo "Passed: $check"
done
