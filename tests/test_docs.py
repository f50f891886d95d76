"""Each page's examples run in order, in an empty folder beside a copy of the sample nets."""

import re
import subprocess
import sys

import pytest

from tests.support.examples import ROOT, run_examples
from tools.record_release import BLOCK, examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_name_a_heading_that_exists(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", BLOCK.sub("", page.read_text())):
        headings = re.findall(r"^#+ (.+)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}, target


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_support_table_is_current():
    fresh = subprocess.run([sys.executable, ROOT / "tools" / "write_support_table.py"], capture_output=True, text=True)
    assert fresh.stdout == (ROOT / "docs" / "operators.md").read_text(), "run tools/write_support_table.py"
