"""`show` and `sandbox-rlm show`."""

import base64
import html
import io
import re
import shutil
import sys
from importlib import metadata

import IPython.display
import PIL.Image
import pytest
from IPython.core.formatters import DisplayFormatter

import sandbox_rlm
from sandbox_rlm import File, StepRecord, show
from sandbox_rlm.cli import main
from sandbox_rlm.watching import Chart, ToolCall
from tests.support import PROJECT, Scripted, run_python

STORED = PROJECT / "tests/stored/records-0.2"
MARKUP = "[/oops] [link=x]y[/link] :smile: <script>alert(1)</script>"
CONTROLS = "\x1b[2J\x1b]0;title\x07\x9b\r\u202e\ud800"
SPELT_OUT = r"\x1b[2J\x1b]0;title\x07\x9b\r\u202e\ud800"
SVG = b"<svg onload='alert(1)'/>"


def picture(kind="PNG"):
    PIL.Image.new("RGB", (2, 2)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def step_full_of(text):
    charts = Chart(text, SVG), Chart("a.png", SVG), Chart("a.html", b"<script>"), Chart("b.png", picture())
    return StepRecord(1, f"# {text}", text, text, 0.1, (ToolCall(text, "", text, None, 0),), charts, "s", {text: text})


@pytest.fixture
def terminal(monkeypatch, capsys):
    """Gives what was printed, without the colours. Any other escape stays."""
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "400"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)

    def read():
        text = capsys.readouterr().out
        assert "\x1b[0m" in text
        return re.sub(r"\x1b\[[\d;]*m", "", text)

    return read


def test_a_step_shows_all_its_parts(capsys):
    calls = tuple(ToolCall("price", f"{n}", "2.5", None, 0.25) for n in range(12))
    output = "first\u3000線" + "x" * 9000 + "last"
    show(StepRecord(3, "total = 1\ntotal", output, "KeyError", 1.5, calls, (Chart("c.png", b"1234"),), "abcdef0123"))
    text = capsys.readouterr().out
    parts = ["Step 3, 1.5 s  session abcdef01", "1 total = 1", "[250 ms] price(9) -> 2.5", "and 2 more tool calls"]
    parts += ["first\u3000線", "[5,011 characters left out]", "last\nKeyError", "Chart c.png, 4 bytes"]
    assert [part for part in parts if part not in text] == []
    with pytest.raises(TypeError, match="on_step=show"):
        show("text")


def test_guest_text_stays_text_in_a_terminal(terminal):
    show(step_full_of(MARKUP + CONTROLS))
    text = terminal()
    assert text.count(MARKUP + SPELT_OUT) == 8 and text.replace("\n", "").isprintable()


def test_a_stream_that_lacks_a_character(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    show(StepRecord(1, "'é'", "線"))
    assert rb"\u7dda" in stream.buffer.getvalue()


def test_a_notebook_gets_text_and_pictures_only(monkeypatch):
    bundles = []

    def display(thing, raw=False):
        bundles.append(thing if raw else DisplayFormatter().format(thing)[0])

    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setattr(IPython.display, "display", display)
    show(step_full_of(MARKUP))
    page, chart = bundles
    assert set(re.findall(r"</?(\w+)", page["text/html"])) == {"pre", "span"}
    assert MARKUP in html.unescape(page["text/html"])
    assert chart == {"image/png": base64.b64encode(picture()).decode()}


@pytest.mark.parametrize(
    ("name", "data", "kinds"),
    [
        ("a.png", picture(), ["image/png"]),
        ("a.dat", picture("JPEG"), ["image/jpeg"]),
        ("a.png", SVG, []),
        ("a.svg", SVG, []),
    ],
    ids=["png", "jpeg", "svg named png", "svg"],
)
def test_a_file_that_is_a_picture_displays_as_itself(tmp_path, name, data, kinds):
    (tmp_path / name).write_bytes(data)
    bundle, _ = DisplayFormatter().format(File(tmp_path / name))
    assert bundle.pop("text/plain").startswith("<File")
    assert {kind: base64.b64decode(text) for kind, text in bundle.items()} == dict.fromkeys(kinds, data)


def test_rich_is_imported_only_to_show_something():
    script = "import sys, dspy; before = {*sys.modules}; import sandbox_rlm; print(*{*sys.modules} - before)"
    assert not [name for name in run_python(script).split() if name.startswith(("rich", "pygments", "IPython"))]


@pytest.mark.once
def test_guest_text_stays_text_in_the_listing_and_the_replay(watched, terminal):
    text = MARKUP + CONTROLS[:-1]
    watched.run(f"print({text!r})", f"SUBMIT({text!r})", inputs={"n": text})
    assert main(["show", str(watched.directory)]) == 0
    listing = terminal()
    assert main(["show", str(watched.calls()[0].entry)]) == 0
    for shown in (listing, terminal()):
        assert f"answer: {MARKUP}\\x1b[2J" in shown and shown.replace("\n", "").isprintable()


@pytest.mark.once
def test_a_listing_has_a_line_for_each_call_and_goes_on_past_a_bad_entry(watched, capsys):
    watched.run("SUBMIT('one\\ntwo')", inputs={"n": "first"})
    watched.run("n", inputs={"n": "second"}, lm=Scripted(lambda prompt: {"answer": "a guess"}))
    for name, text in {"0-damaged": "{oops}\n", "1-newer": '{"version": 2}\n'}.items():
        (watched.directory / name).mkdir()
        (watched.directory / name / "call.jsonl").write_text(text)
    (watched.directory / "notes.txt").touch()
    assert main(["show", str(watched.directory)]) == 1
    out, errors = capsys.readouterr()
    first, second = out.splitlines()
    assert re.search(r"submitted, 1 step, .*n: first\s+-> answer: one two", first)
    assert re.search(r"out of steps, .*n: second\s+-> answer: a guess", second)
    assert "0-damaged is damaged" in errors and "1-newer has format 2" in errors


def test_a_directory_with_no_records(tmp_path, capsys):
    assert main(["show", str(tmp_path)]) == 0
    assert "holds no record" in capsys.readouterr().out
    assert main(["show", str(tmp_path / "absent")]) == 1
    assert "absent cannot be read" in capsys.readouterr().err


def test_the_records_of_release_0_2(tmp_path, capsys):
    runs = shutil.copytree(STORED, tmp_path / "moved") / "runs"
    assert main(["show", str(runs)]) == 0
    outcomes = re.findall(r"^\S+  ([a-z ]+),", capsys.readouterr().out, re.MULTILINE)
    assert outcomes == ["submitted", "out of steps", "failed", "unfinished"]
    assert main(["show", str(min(runs.iterdir()))]) == 0
    replay = capsys.readouterr().out
    parts = ["item: tea", "price_of('tea') -> 2.5", "ZeroDivisionError", "expected float", "price: 2.5"]
    assert [part for part in parts if part not in replay] == []
    chart, outputs = re.findall(r"^(?:Chart \S+|Saved): (.*)", replay, re.MULTILINE)
    assert PIL.Image.open(chart).tobytes() == PIL.Image.open(f"{outputs}/chart-1.png").tobytes()


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"sandbox-rlm {sandbox_rlm.__version__}\n"
    assert sandbox_rlm.__version__ == metadata.version("sandbox-rlm")
