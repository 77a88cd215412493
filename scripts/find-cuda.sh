#!/usr/bin/env bash
# Says what CUDA this machine has, for CMake, pip and make alike.
#
#   find-cuda.sh driver   the newest CUDA that the driver supports, such as 12.4
#   find-cuda.sh cards    the generations of its cards from Ampere on, such as 80,90
#   find-cuda.sh nvcc     the compiler to build with, or nothing if the build is for the CPU alone
#
# The last reads ATTENTILE_CUDA, ATTENTILE_CUDA_CARDS and CUDACXX. If GPU kernels are called for and
# no nvcc will do, it says why and fails: with status 2 if NVIDIA's compiler wheels would do.
set -u

# Older ones serialise the wgmma instructions of every Hopper kernel.
oldest_nvcc=12.9

older() { ! printf '%s\n' "$2" "$1" | sort --check=quiet --version-sort; }

driver() {
  nvidia-smi 2> /dev/null | sed -nE 's/.*CUDA (UMD )?Version: *([0-9]+\.[0-9]+).*/\2/p'
}

capabilities() {
  nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2> /dev/null | grep -E '^[0-9]+\.[0-9]'
}

# A card runs the machine code of the first of its generation.
cards() { capabilities | awk -F. '$1 >= 8 { print $1 * 10 }' | sort -nu | paste -sd,; }

has_gpu() {
  if [[ $(capabilities) ]]; then [[ $(cards) ]]; else [[ -e /dev/nvidiactl ]]; fi
}

# In PyTorch's order, and then the toolkits that are installed beside the default one.
compilers() {
  [[ ${CUDACXX-} ]] && echo "$CUDACXX" && return
  {
    printf '%s/bin/nvcc\n' ${CUDA_HOME:+"$CUDA_HOME"} ${CUDA_PATH:+"$CUDA_PATH"}
    type -ap nvcc
    printf '%s/bin/nvcc\n' "${ATTENTILE_TOOLKITS-/usr/local}"/cuda{,-*}
  } | xargs -d '\n' realpath --quiet --canonicalize-existing --no-symlinks | awk '!seen[$0]++'
}

find_nvcc() {
  local choice=${ATTENTILE_CUDA:-AUTO} driver path version refused=
  [[ ${choice^^} == @(OFF|NO|FALSE|0) ]] && return
  driver=$(driver)
  # Whoever names both the compiler and the cards may be building for another machine.
  [[ ${CUDACXX-} && ${ATTENTILE_CUDA_CARDS:-native} != native ]] && driver=

  while read -r path; do
    version=$("$path" --version 2> /dev/null | sed -nE 's/.*release ([0-9]+\.[0-9]+).*/\1/p')
    if [[ ! $version ]]; then
      refused+=" $path does not run."
    elif older "$version" $oldest_nvcc; then
      refused+=" $path is CUDA $version, which would make the kernels slow."
    elif [[ $driver ]] && older "$driver" "${version%.*}.0"; then
      refused+=" $path is CUDA $version, but the driver supports only CUDA $driver."
    else
      type -P "$path"
      return
    fi
  done < <(compilers)
  [[ ${choice^^} == AUTO && ! $refused ]] && ! has_gpu && return

  local status=1 remedy="Install CUDA $oldest_nvcc, for example with \`conda create -p DIR \
-c conda-forge cuda-nvcc-impl=$oldest_nvcc\`, and set CUDA_HOME to its folder."
  if [[ $driver ]] && older "$driver" 12.0; then
    remedy="Update the driver, which supports only CUDA $driver, to one for CUDA 12.0 or later."
  elif [[ $driver ]] && older "$driver" 13.0; then
    remedy="NVIDIA's compiler wheels are CUDA 13, too new for a driver for CUDA $driver. $remedy"
  elif [[ ${CUDACXX-} ]]; then
    remedy="Unset CUDACXX, or set it to another."
  elif [[ $driver || ${choice^^} != AUTO ]]; then
    status=2
  fi
  echo "attentile's GPU kernels need nvcc $oldest_nvcc or later.${refused:- There is no nvcc under \
CUDA_HOME, on the PATH or in /usr/local/cuda.} $remedy To build for the CPU alone, set \
ATTENTILE_CUDA=OFF." >&2
  return $status
}

case ${1-} in
  driver | cards) "$1" ;;
  nvcc) find_nvcc ;;
  *) echo "Usage: $0 driver | cards | nvcc" >&2 && exit 1 ;;
esac
