"""The manual's code runs, and its links lead somewhere.

A page's Python blocks run as one script, among the files that they name, with a model that writes the page's steps.
"""

import dataclasses
import re
import shutil
import subprocess

import dspy
import matplotlib
import pandas as pd
import pytest

from sandbox_rlm.options import Options
from tests.forked import run_script
from tests.support import PROJECT

PAGES = [*sorted(PROJECT.glob("*.md")), *sorted(PROJECT.glob("docs/*.md"))]
NEED_DSPY_3_5 = {"apps.md", "libraries.md"}

# By page: what the model writes, in order, and patterns for what the page then prints.
SCRIPTS = {
    "README.md": (["SUBMIT(str(sum(map(int, str(2**1000)))))"], ["^1366$"]),
    "data.md": (
        [
            "import pandas as pd; totals = pd.read_excel(workbook).groupby('region').sum(); totals.plot.bar()",
            "SUBMIT(totals=totals, chart='chart-1.png')",
            "SUBMIT(sales.groupby('region').units.sum().idxmax())",
            "assert [path.name for path in letters.iterdir()] == ['first.txt']; SUBMIT(contract.read_text())",
            "import subprocess; (repo / 'shop.py').write_text('PRICE = 2')\n"
            "subprocess.run('pytest --version && git commit -am Fix', shell=True, cwd=repo, check=True); SUBMIT(repo)",
            *["assert table.parent.name == 'warehouse'; SUBMIT(str(table.read_text().count('\\n')))"] * 2,
            "open('outputs/primes.txt', 'w').write('2 3 5 7'); SUBMIT('Saved.')",
            "import matplotlib.pyplot as plt; assert plt.rcParams['font.family'][1] == 'STIXGeneral'\n"
            "plt.bar(['a'], [3]); plt.show(); SUBMIT('Drawn.')",
        ],
        ["north +7", r"chart-1\.png$", "^north$", "^git -C shop pull /", r"^100\.0$"],
    ),
    "libraries.md": (
        [
            "import humanize; SUBMIT(humanize.intword(10**9))",
            "SUBMIT(open('rates.csv').read())",
            "SUBMIT('pandas ' + pd.__version__)",
        ],
        [r"^1\.0 billion$", r"^EUR,1\.08$", r"^pandas \d"],
    ),
    "apps.md": (
        [
            "primes = [n for n in range(2, 1000) if all(n % d for d in range(2, n))]; SUBMIT('Done.')",
            "SUBMIT(str(sum(n % 10 == 7 for n in primes)))",
            "squares = [n * n for n in range(8)]; SUBMIT('Done.')",
            "SUBMIT(str(sum(squares)))",
            "SUBMIT(f'Only {stock(\"lamp\")}')",
            "print(1, 2, 3); SUBMIT('Counted.')",
            "SUBMIT(str(get_sum(19, b=23)['sum']))",
        ],
        ["^46$", "^140$", "^Only 12$", r"^1 2 3\nCounted\.$", "^42$"],
    ),
    "debugging.md": (["SUBMIT(str(30 - 1))"], ["^29$", r'"name": "sandbox\.step"']),
    "backends.md": (["SUBMIT(str(2**100))"], [f"^{2**100}$"]),
}


def code_in(page):
    text = page.read_text(encoding="utf-8")
    return re.findall(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.fixture
def folder(tmp_path):
    """The files that the pages speak of."""
    texts = {
        "terms.txt": "Pay within 30 days.",
        "letters/first.txt": "Dear Sir",
        "letters/sent.log": "",
        "archive/2023.csv": "north,5\n",
        "archive/2024.csv": "north,5\nsouth,7\n",
        "shop/shop.py": "PRICE = 1",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for command in ("init", "add .", "-c user.name=a -c user.email=a@example.com commit -m Start"):
        subprocess.run(["git", *command.split()], cwd=tmp_path / "shop", check=True, capture_output=True)
    sales = pd.DataFrame({"region": ["north", "south", "north"], "units": [3, 5, 4]})
    sales.to_excel(tmp_path / "sales.xlsx", index=False)
    shutil.copy(PROJECT / "tests/mcp_server.py", tmp_path / "server.py")
    # Any font shows that the recipe registers and chooses it.
    shutil.copy(f"{matplotlib.get_data_path()}/fonts/ttf/STIXGeneral.ttf", tmp_path / "NotoSansCJK-Regular.ttc")
    return tmp_path


@pytest.mark.parametrize("page", list(filter(code_in, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page, server, folder):
    if page.name in NEED_DSPY_3_5 and not hasattr(dspy, "InterpreterPool"):
        pytest.skip("the page uses DSPy 3.5")
    steps, patterns = SCRIPTS.get(page.name, ([], []))
    server.steps += steps
    (folder / "page.py").write_text("\n".join(code_in(page)), encoding="utf-8")
    done = run_script(folder / "page.py", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert not server.steps
    for pattern in patterns:
        assert re.search(pattern, done.stdout, re.MULTILINE), done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_has_every_option():
    table = (PROJECT / "docs/reference.md").read_text(encoding="utf-8").partition("## Options")[2].partition("\n## ")[0]
    assert {field.name for field in dataclasses.fields(Options)} <= set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE))
