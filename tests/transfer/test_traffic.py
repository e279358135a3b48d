"""What goes over the wire, counted at the stand-ins."""

import random
from types import SimpleNamespace

import pytest

from sandbox_rlm.connection import loader
from tests.support import error_of, run_python, terminal

LOGS = "".join(
    f"2026-01-02T03:04:{n % 60:02}Z INFO checkout request={n} took={n * 7 % 900}ms\n" for n in range(180_000)
)


def sent_by(provider, action):
    before = provider.stats()["bytes_in"]
    action()
    return provider.stats()["bytes_in"] - before


def test_an_input_is_sent_once_compressed_and_again_only_when_it_changes(cloud, provider):
    box = cloud({"tool": len})
    inputs = {"logs": LOGS, "rows": [{"id": n, "note": random.Random(n).randbytes(8).hex()} for n in range(20_000)]}
    box.start()
    assert sent_by(provider, lambda: box("1", {"logs": LOGS})) < len(LOGS) / 3
    assert sent_by(provider, lambda: box("1", inputs)) > 100_000
    assert sent_by(provider, lambda: box("1", inputs)) < 2000
    assert sent_by(provider, lambda: box("1", {"logs": LOGS[:-1] + "\n", "rows": list(inputs["rows"])})) < 2000
    inputs["rows"][0]["id"] = False
    assert 100_000 < sent_by(provider, lambda: box("1", inputs)) < 400_000
    assert box("rows[0]['id'] is False and len(logs)", inputs) == len(LOGS)


def test_the_guest_holds_one_copy_of_an_input(box):
    count = "import gc; sum(type(thing) is list and thing[:1] == [marker] for thing in gc.get_objects())"
    assert box(count, {"xs": ["marked"], "marker": "marked"}) == 1
    box("1")
    assert box(count.replace("thing[:1] == [marker]", "len(thing) == 1 and thing[0] == marker")) == 1


@pytest.mark.once
def test_output_is_streamed_only_on_request_and_an_endless_print_becomes_a_trickle(cloud, provider):
    code = "import time\nuntil = time.time() + 1\nwhile time.time() < until: print('x' * 9999)"
    for options, most in (({}, 1.5e6), ({"on_output": len}, 5e6)):
        box, before = cloud(**options), provider.stats()["bytes_out"]
        assert "truncated" in box(code)
        assert provider.stats()["bytes_out"] - before < most


def test_a_start_takes_a_create_and_a_run(cloud, provider):
    cloud().start()
    assert sorted(request["op"] for request in provider.requests() if request["op"] not in ("network", "send")) == [
        "create",
        "run",
    ]


def test_the_command_line_is_short():
    sandbox = SimpleNamespace(is_local=False, must_shut_sockets=True, can_reattach=True)
    assert len(" ".join(loader.to_attach(sandbox, ".sandbox-rlm-0123456789ab", 1, False).arguments)) < 1000


MEASURE = """
    import resource, sys, sandbox_rlm
    unit = 1 if sys.platform == 'darwin' else 1024
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    guest_peak = f'import resource; resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * {unit}'
    if sys.platform == 'linux':  # where a process inherits its parent's ru_maxrss
        guest_peak = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024"
        peak = lambda: eval(guest_peak)
    box = sandbox_rlm.SandboxInterpreter(backend=sys.argv[1])
    box.start()
"""


@pytest.mark.parametrize("shape", ["line * 10**6", "[line * 10**4 + str(n) for n in range(100)]"])
@pytest.mark.once
@pytest.mark.large
def test_100_mb_of_text_fits_a_small_guest(provider, shape):
    script = f"""{MEASURE}
    line = 'x' * 99 + '\\n'
    text = {shape}
    before = peak()
    assert [box('len(text)', {{'text': text}}) for _ in range(3)] == [len(text)] * 3
    print(peak() - before, box(guest_peak))
    """
    host, guest = map(int, run_python(script, provider.name).split())
    assert host < 300e6 and guest < 350e6


@pytest.mark.once
@pytest.mark.large
def test_a_large_file_is_streamed_both_ways(provider, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(500_000_000)
    script = f"""{MEASURE}
    before = peak()
    box = sandbox_rlm.SandboxInterpreter(backend=sys.argv[1], files={{'large': sys.argv[2]}}, output_dir=sys.argv[3])
    assert box('import os; os.path.getsize("large")') == 500_000_000
    box('os.truncate("large", 150_000_000); os.rename("large", "outputs/large")')
    print(peak() - before, box(guest_peak))
    """
    host, guest = map(int, run_python(script, provider.name, tmp_path / "large", tmp_path / "out").split())
    assert host < 100e6 and guest < 100e6
    [copy] = tmp_path.glob("out/*/large")
    assert copy.stat().st_size == 150_000_000
    copy.unlink()


@pytest.mark.once
def test_a_slow_upload_says_so_and_a_quick_one_does_not(cloud, provider, caplog, monkeypatch):
    box = cloud()
    assert box("len(text)", {"text": "x" * 100_000}) == 100_000 and "Uploading" not in caplog.text
    monkeypatch.setattr("sandbox_rlm.transfer.uploads._QUIET_SECONDS", 2)
    provider.fail("upload", "ok", delay=3)
    assert box("len(text)", {"text": "y" * 100_000}) == 100_000
    assert "Uploading data to the sandbox" in caplog.text


def test_the_limit_on_inputs_is_on_their_total(interpreters):
    half = "x" * (129 * 2**20)
    with terminal("second.*256 MiB"):
        interpreters()("1", {"first": half, "second": half})


def test_at_most_10000_output_files_are_saved(interpreters, tmp_path):
    box = interpreters(output_dir=tmp_path)
    assert "10,000 files" in error_of(box, "for n in range(10_001): open(f'outputs/{n}', 'w').close()")
    assert len(list(tmp_path.glob("*/*"))) == 10_000
