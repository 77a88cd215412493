#!/usr/bin/env bash
# Usage: install-conda-packages.sh DIRECTORY PACKAGE...
# For what neither Debian nor PyPI has. That includes nvcc 12, whose wheel holds only the assembler.
set -euo pipefail

if ! conda=$(type -P micromamba || type -P mamba || type -P conda); then
  echo "Fetching ${*:2} needs micromamba, mamba or conda on the PATH." >&2
  exit 1
fi
"$conda" create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
