"""A progress bar on a terminal and lines in a log, though mpirun gives each rank a terminal."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import termios

import pytest
from conftest import BIN, ROOT
from test_resume import Runs

COLUMNS = 50
MPIRUN = (ROOT / "launch" / "mpirun", "-n", 2)
WRAPPER = ("sh", "-c", '"$@"; exit $?', "sh")


def at_a_terminal(command, stdout=None):
    """Runs `command` as a person at a terminal does, and returns what that was sent."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, COLUMNS, 0, 0))
    with subprocess.Popen(
        list(map(str, command)),
        stdin=theirs,
        stdout=stdout or theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as process:
        os.close(theirs)
        sent = b""
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while part := os.read(ours, 1 << 16):
                sent += part
    os.close(ours)
    assert process.returncode == 0, sent
    return sent.decode()


@pytest.fixture
def trainer(tmp_path):
    return (BIN / "tandem-lm", *Runs(tmp_path).flags(6, "--no-save", "--eval-every", 3))


@pytest.mark.parametrize("launcher", [(), (*MPIRUN, *WRAPPER)], ids=["alone", "mpirun"])
def test_a_terminal_gets_a_bar_of_its_width(trainer, launcher):
    sent = at_a_terminal([*launcher, *trainer])
    bars = re.findall(r"\x1b\[K(step \d/6 \[#+-+\].*?)\x1b\[A", sent)
    # The time that is left does not fit, and no figure is cut in two.
    assert re.fullmatch(r"step 1/6 \[#-{9}\]  loss \d\.\d{4}(  \d+ tokens/s)?", bars[0])
    assert len(bars[0]) < COLUMNS
    assert re.findall(r"step (\d)/6  loss .*\s+validation loss", sent) == ["3", "6"]


def test_a_log_gets_lines_though_mpirun_was_started_at_a_terminal(trainer, tmp_path):
    with (tmp_path / "log").open("w") as log:
        at_a_terminal([*MPIRUN, *trainer], stdout=log)
    text = (tmp_path / "log").read_text()
    assert ("\nstep 1/6  loss" in text, "\x1b" in text) == (True, False)


def test_the_flag_overrules_the_terminal(trainer):
    sent = at_a_terminal([*trainer, "--progress", "lines"])
    assert ("\nstep 1/6  loss" in sent, "\x1b" in sent) == (True, False)
