"""A restart can itself be cut short."""

import os
import signal
import sys

import pytest

from tests.support import error_of, eventually, soon


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_ctrl_c_while_set_up_is_repeated_costs_neither_the_session_nor_its_inputs(interpreters):
    setup = "import os, time\nif os.path.exists('slow'): os.unlink('slow'); print('slow'); time.sleep(60)"
    box = interpreters(setup=setup)
    box("paid_for = 42; _ = open('slow', 'w')", {"rows": [1]})

    def press_once_it_sleeps():
        def has_begun():
            try:
                return box.read_file("slow") is None
            except FileNotFoundError:
                return True

        eventually(has_begun)
        os.kill(os.getpid(), signal.SIGINT)

    soon(press_once_it_sleeps, 0)
    with pytest.raises(KeyboardInterrupt):
        box("os._exit(1)")
    assert "as they were" in error_of(box, "pass")
    assert box("paid_for, rows") == (42, [1])
