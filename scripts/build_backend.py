"""scikit-build-core, with NVIDIA's compiler wheels as a requirement of builds that need them."""

import os
import subprocess
import sys
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

SCRIPTS = Path(__file__).parent
WHEELS_WOULD_DO = 2

# CMake looks along the whole PATH, so these come after the machine's own toolkits.
for folder in (Path(each, "nvidia/cu13/bin") for each in sys.path):
    if folder.is_dir():
        os.environ["PATH"] += f"{os.pathsep}{folder}"


def _compiler_wheels() -> list[str]:
    search = subprocess.run(["bash", SCRIPTS / "find-cuda.sh", "nvcc"], capture_output=True)
    if search.returncode != WHEELS_WOULD_DO:
        return []
    return (SCRIPTS / "nvcc-wheels.txt").read_text().split()


def get_requires_for_build_wheel(config_settings=None):
    return build.get_requires_for_build_wheel(config_settings) + _compiler_wheels()


def get_requires_for_build_editable(config_settings=None):
    return build.get_requires_for_build_editable(config_settings) + _compiler_wheels()
