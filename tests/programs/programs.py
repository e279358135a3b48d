"""What models reach for, as steps that fail unless they get the right result."""

PRELUDE = """
import os, pathlib, subprocess, sys

def sh(script, **files):
    for name, text in files.items():
        pathlib.Path(name.replace("_dot_", ".")).write_text(text)
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0 and "denied" not in done.stderr, done
    return done.stdout.strip()

pathlib.Path("sales.csv").write_text("city,total\\nOslo,40\\nLima,5\\nOslo,2\\n")
"""

PACKAGES = {
    "pandas": ["pandas", "pyarrow"],
    "polars": ["polars"],
    "duckdb": ["duckdb"],
    "sqlite": [],
    "scikit-learn": ["scikit-learn"],
    "plots and PDF": ["matplotlib", "pypdf"],
    "Excel": ["openpyxl"],
    "pytest": ["pytest"],
}

LIBRARIES = {
    "pandas": """
        import pandas
        pandas.read_csv("sales.csv").to_parquet("sales.parquet")
        assert pandas.read_parquet("sales.parquet").groupby("city").total.sum()["Oslo"] == 42
    """,
    "polars": """
        import polars
        assert polars.scan_csv("sales.csv").filter(city="Oslo").collect()["total"].sum() == 42
    """,
    "duckdb": """
        import duckdb
        assert duckdb.sql("select 42").fetchall() == [(42,)]
        with duckdb.connect("sales.duckdb") as db:
            db.sql("create table sales as from 'sales.csv'")
            assert db.sql("select sum(total) from sales where city = 'Oslo'").fetchall() == [(42,)]
    """,
    "sqlite": """
        import sqlite3
        db = sqlite3.connect("sales.db")
        db.executescript("pragma journal_mode=wal; create table t as select 42; vacuum")
        assert db.execute("select * from t").fetchall() == [(42,)]
    """,
    "scikit-learn": """
        import joblib, numpy
        from sklearn.ensemble import RandomForestClassifier
        x = numpy.arange(40).reshape(-1, 1)
        forest = RandomForestClassifier(5, n_jobs=2, random_state=0).fit(x, x.ravel() > 20)
        assert list(forest.predict([[0], [39]])) == [False, True]
        large = numpy.ones(300_000)  # enough for joblib to hand it to its processes in shared memory
        assert joblib.Parallel(n_jobs=2)(joblib.delayed(numpy.sum)(large) for _ in range(9)) == [300_000] * 9
        from sklearn.cluster import KMeans
        from sklearn.model_selection import GridSearchCV
        assert GridSearchCV(KMeans(), {"n_clusters": [1, 4]}, n_jobs=2).fit(x).best_params_ == {"n_clusters": 4}
    """,
    "plots and PDF": """
        import matplotlib.pyplot as plt, pypdf
        plt.plot([1, 2]), plt.title("Sales"), plt.savefig("chart.png"), plt.savefig("chart.pdf"), plt.close()
        assert pathlib.Path("chart.png").read_bytes()[1:4] == b"PNG"
        assert "Sales" in pypdf.PdfReader("chart.pdf").pages[0].extract_text()
    """,
    "Excel": """
        import pandas
        pandas.read_csv("sales.csv").to_excel("sales.xlsx")
        assert pandas.read_excel("sales.xlsx").total.sum() == 47
    """,
    "pytest": """
        test = "def test_it(tmp_path): (tmp_path / 'x').touch()"
        assert "1 passed" in sh("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest test_it.py", test_it_dot_py=test)
    """,
}

# By the command that each needs.
COMMANDS = {
    "git": """
        script = "git init -q r; cd r; echo 1 > a; chmod +x a; git add a; git commit -qm first; git clone -q . ../copy"
        assert sh(f"{script}; git -C ../copy log --format=%s; git ls-files -s").split()[:2] == ["first", "100755"]
    """,
    "tar": """
        sh("mkdir in out; touch -t 200102030405 in/a; chmod 750 in/a; ln -s a in/b; tar czf t in; tar xzf t -C out")
        sh("cp -pR out/in kept")
        assert (os.stat("kept/b").st_mode & 0o777, os.stat("kept/b").st_mtime) == (0o750, os.stat("in/a").st_mtime)
        assert os.stat("in/a").st_mtime < 10**9
    """,
    "bash": """assert sh("bash -c 'cat <(echo 4) - <<< 2'").split() == ["4", "2"]""",
    "sqlite3": """assert sh("sqlite3 :memory: 'select 42'") == "42" """,
    "perl": """assert sh("perl -MFile::Temp -MList::Util=sum -e 'File::Temp->new; print sum 40, 2'") == "42" """,
    "node": """assert sh("node -p 'fs.statSync(os.tmpdir()).isDirectory() && 42'") == "42" """,
    "npm": """assert sh("npm run -s it", package_dot_json='{"scripts": {"it": "echo 42"}}') == "42" """,
    "gcc": """assert sh("gcc a.c -o a; ./a", a_dot_c='#include <stdio.h>\\nint main() { puts("42"); }') == "42" """,
    "make": """assert sh("make -s -j2", Makefile="all:; @echo 42") == "42" """,
    "javac": """
        body = 'java.security.MessageDigest.getInstance("SHA-256"); System.out.print(42);'
        source = "class A { public static void main(String[] a) throws Exception { %s } }" % body
        assert sh("java A.java", A_dot_java=source) == "42"
    """,
    "ruby": """assert sh("ruby -rjson -e 'print 42.to_json'") == "42" """,
    "cargo": """assert sh("cargo new -q hello; cd hello; cargo run -q --offline") == "Hello, world!" """,
    "go": """assert sh("go run a.go 2>&1", a_dot_go="package main\\nfunc main() { print(42) }") == "42" """,
}
