"""Each page's examples run in order, in an empty folder beside a copy of the sample nets."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)

# Runs in its own process, so that what a page registers or seeds stays there.
RUNNER = """
import ast, pathlib, subprocess, sys
namespace = {"__name__": "__main__"}
for language, title, code in ast.literal_eval(sys.stdin.read()):
    if title:
        pathlib.Path(title).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(title).write_text(code)
    elif language == "python":
        exec(compile(code, "<example>", "exec"), namespace)
    else:
        subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True, stdin=subprocess.DEVNULL)
"""


def examples(page):
    return [block for block in BLOCK.findall(page.read_text()) if block[1] or block[0] in ("python", "sh")]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    shutil.copytree(ROOT / "sample_nets", tmp_path / "sample_nets")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, "-c", RUNNER],
        input=repr(examples(page)),
        cwd=tmp_path,
        env={**os.environ, "PATH": path, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_support_table_is_current():
    fresh = subprocess.run([sys.executable, ROOT / "tools" / "write_support_table.py"], capture_output=True, text=True)
    assert fresh.stdout == (ROOT / "docs" / "operators.md").read_text(), "run tools/write_support_table.py"
