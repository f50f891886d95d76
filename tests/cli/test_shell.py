"""The program in pipes, on terminals and in folders that it may not write."""

import contextlib
import ctypes
import json
import os
import pty
import re
import shutil
import subprocess

import numpy as np
import pytest
from devplace.cli.app import COMMANDS
from devplace.cli.console import say_json

from tests.support.command_line import DEVPLACE, devplace_command
from tests.support.mpi import TIMEOUT
from tests.support.small_models import SAMPLE_NETS

DIGITS = SAMPLE_NETS / "digits"
TRAIN = ["train", DIGITS, "--data", DIGITS / "train.npz", "--steps", 3]
RUN = ["run", DIGITS, "--data", DIGITS / "test.npz"]
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1


def start(*arguments, environment=None, **options):
    unset = ("PYTHONUNBUFFERED", "NO_COLOR", "TTY_COMPATIBLE")
    variables = {name: value for name, value in os.environ.items() if name not in unset} | (environment or {})
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([*DEVPLACE, *map(str, arguments)], env=variables, text=True, timeout=TIMEOUT, **streams)


@pytest.fixture
def unread_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_goes_on_when_nobody_reads_its_progress(ranks, unread_pipe, tmp_path):
    done = start(*TRAIN, "-o", tmp_path, "--ranks", ranks, "--json", stderr=unread_pipe)
    assert (done.returncode, json.loads(done.stdout)["steps"]) == (0, 3)
    assert np.load(tmp_path / "checkpoint.npz")["counts"][0] == 3


def test_closed_streams_stop_nothing(tmp_path):
    done = start(*RUN, "-o", tmp_path / "results.npz", preexec_fn=lambda: os.closerange(0, 3))
    assert done.returncode == 0
    assert np.load(tmp_path / "results.npz")["prob"].shape == (357, 10)


def test_a_report_that_nobody_reads_ends_in_silence(unread_pipe):
    done = start("--version", stdout=unread_pipe)
    assert (done.returncode, done.stderr) == (1, "")


def test_a_pipe_is_refused_as_an_output_or_a_dataset(tmp_path):
    assert "a pipe" in start("convert", DIGITS, "-o", "/dev/stdout").stderr
    assert "a pipe" in start("train", DIGITS, "--data", "/dev/stdin", "-o", tmp_path, input="PK").stderr


def test_json_holds_only_finite_numbers(capsys):
    say_json({"loss": float("nan"), "scores": [float("inf"), 0.1]})
    assert json.loads(capsys.readouterr().out) == {"loss": None, "scores": [None, 0.1]}


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_it_is_refused(no_color):
    screen, terminal = pty.openpty()
    start(*RUN, stderr=terminal, environment={"TERM": "xterm", **({"NO_COLOR": no_color} if no_color else {})})
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as file:
        while chunk := file.read(4096):
            shown += chunk
    assert b"357/357" in shown
    assert bool(re.search(rb"\x1b\[3[0-9;]+m", shown)) == (not no_color)


@pytest.mark.parametrize(("typed", "offered"), [("tr", ["train"]), ("train --strategy-", ["--strategy-option"])])
def test_the_shell_completes(typed, offered):
    words = {"COMP_WORDS": f"devplace {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert start(environment={"_DEVPLACE_COMPLETE": "complete_bash", **words}).stdout.split() == offered


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_and_json(command):
    text = devplace_command(command, "--help").out
    assert re.search(rf"Examples:\n +devplace {command}", text)
    assert "--json" in text


def obey_permissions():
    if os.geteuid() == 0:
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)


@pytest.mark.parametrize(
    "arguments",
    [
        ["convert", DIGITS, "-o", "locked/earlier"],
        [*TRAIN, "-o", "locked", "--ranks", 2],
        [*TRAIN, "-o", "run", "--profile", "locked/trace.json"],
    ],
    ids=["convert", "ranks", "profile"],
)
def test_a_read_only_folder_is_found_before_any_step_and_stays_whole(arguments, tmp_path):
    (locked := tmp_path / "locked").mkdir()
    (locked / "earlier").write_text("earlier")
    locked.chmod(0o555)
    done = start(*arguments, cwd=tmp_path, preexec_fn=obey_permissions)
    locked.chmod(0o755)
    assert done.returncode == 1
    assert re.fullmatch(r"error: cannot write \S*locked\S*: Permission denied. .* its permissions.\n", done.stderr)
    assert sorted(tmp_path.rglob("*")) == [locked, locked / "earlier"]
    assert (locked / "earlier").read_text() == "earlier"


def test_paths_need_not_be_utf_8(tmp_path, monkeypatch):
    folder = shutil.copytree(DIGITS, tmp_path / os.fsdecode(b"caf\xe9 [1]"))
    monkeypatch.setenv("DEVPLACE_CACHE_DIR", str(folder / "cache"))
    assert devplace_command("run", folder, "--data", folder / "test.npz", "--json").json["samples"] == 357
