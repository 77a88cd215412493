"""The examples, links and paths in the docs. The Python examples of a page run as one program."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import real_model

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
JAX_PAGE = ROOT / "docs/jax.md"  # tests/jax runs its examples, without PyTorch
FOLDERS = r"(?:\.ci|bindings|cmake|docs|examples|include|python|scripts|src|tests)"


def _each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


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


@pytest.mark.slow
@_each([each for each in PAGES if _program(each).strip() and each != JAX_PAGE])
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


def _without_examples(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def _anchors(page):
    """The names that GitHub gives to the headings."""
    headings = re.findall(r"^#+ (.*)", _without_examples(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def _leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in _anchors(target))


@_each(PAGES)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`]*`", "", _without_examples(page))
    links = re.findall(r"\]\((?!https?:)([^)]+)", prose)
    assert [each for each in links if not _leads_somewhere(each, page)] == []


def test_paths_in_code_spans_and_examples_exist():
    paths = {
        path.rstrip(".")
        for page in PAGES
        for code in re.findall(r"```.*?```|`[^`]*`", page.read_text(), flags=re.DOTALL)
        for path in re.findall(rf"(?<![\w/.$-]){FOLDERS}/[\w./*-]*", code)
    }
    assert "src/base/" in paths
    assert [each for each in sorted(paths) if not any(ROOT.glob(each))] == []


def test_pages_that_the_sources_name_exist():
    sources = [
        each for folder in ("src", "tests/emulator") for each in (ROOT / folder).rglob("*.*")
    ]
    named = {page for each in sources for page in re.findall(r"docs/[\w/-]+\.md", each.read_text())}
    assert named
    assert [each for each in sorted(named) if not (ROOT / each).exists()] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / each for each in re.findall(r"\]\(([^)#]+)", index.read_text())}
    assert set(ROOT.glob("docs/**/*.md")) - listed == {index}
