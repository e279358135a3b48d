"""The manual's code runs, and its links lead somewhere."""

import re

import pytest

from tests.forked import run_script
from tests.support import PROJECT

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
README_STEP = """
target = int(targets.read_text().split()[-2])
missed = sales.groupby("region").sum().query("units < @target")
open("report.txt", "w").write(f"{missed.index[0]} missed its target")
SUBMIT(missed=missed, report="report.txt")
"""


def code_in(page):
    text = page.read_text(encoding="utf-8")
    return re.findall(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(code_in, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page, server, tmp_path):
    if page.name == "README.md":
        server.steps.append(README_STEP)
    server.steps += ["SUBMIT(answer=str(globals().get('sales', 'an answer')))"] * 4
    script = "\n".join(code_in(page))
    (tmp_path / "page.py").write_text(script, encoding="utf-8")
    done = run_script(tmp_path / "page.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    if page.name == "README.md":
        assert re.search(r"south +5 south missed its target", done.stdout)
    if ".answer)" in script:
        assert "an answer" in done.stdout or "north      7" in done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace("`", "").replace(" ", "-") for heading in headings]
