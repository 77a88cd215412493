#!/usr/bin/env bash
# Usage: check-julia-package.sh JULIA
# Adds Attentile.jl to a new environment, builds it and tests it, as a user would.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# The package builds its library inside its own folder, so this works on a copy.
cp -r "$checkout"/{CMakeLists.txt,bindings,cmake,docs,include,scripts,src} "$scratch"
rm -rf "$scratch/bindings/julia/deps/build"

# The standard library needs no registry, but Pkg downloads one unless it finds one.
mkdir -p "$scratch/depot/registries/Empty"
cat > "$scratch/depot/registries/Empty/Registry.toml" << 'TOML'
name = "Empty"
uuid = "6f1c3a52-0d0b-4c0e-9b7e-3d5a8e2f4c11"

[packages]
TOML

unset ATTENTILE_LIBRARY
export JULIA_DEPOT_PATH=$scratch/depot: JULIA_PKG_OFFLINE=true JULIA_PKG_SERVER=
export CCACHE_BASEDIR=$scratch
cd "$scratch"
"$1" --threads=2 --project=environment -e '
  using Pkg
  Pkg.develop(path="bindings/julia")
  Pkg.build("Attentile")
  Pkg.test("Attentile")'
