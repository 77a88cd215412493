"""The Python examples of the README and the docs. Those of a page run as one program."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import real_model

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def _program(page):
    """The page with all but its examples blanked, so that an error names the page's own line."""
    lines, inside = [], False
    for line in page.read_text().splitlines():
        is_fence = line.startswith("```")
        inside = line == "```python" if is_fence else inside
        lines.append(line if inside and not is_fence else "")
    return "\n".join(lines)


def _run_on_two_ranks(script):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", script]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "page", [each for each in PAGES if _program(each).strip()], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    program = _program(page)
    if real_model.NAME in program:
        real_model.require_model()
    if "init_process_group" in program:
        (tmp_path / "example.py").write_text(program)
        _run_on_two_ranks(tmp_path / "example.py")
    else:
        torch.manual_seed(0)
        exec(compile(program, page, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [each for each in targets if not (page.parent / each).exists()] == []
