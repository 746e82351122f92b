"""Runs the command line in real processes, forked from one that has imported it, and so started quickly."""

import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

_CONTEXT = multiprocessing.get_context("forkserver")
_OURS = ("_cli", "_training.train", "_export", "_report", "_text.template", "_audit", "_simulate.study")
_CONTEXT.set_forkserver_preload(["pytest", "chardet", "tokenizers", *(f"halfbyte.{name}" for name in _OURS)])
_CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "shutil.copyfile")


def command(folder, *arguments, prepare=None):
    """Runs `halfbyte` in `folder`. The new process first calls `prepare`."""
    with tempfile.TemporaryDirectory() as logs:
        process = _CONTEXT.Process(target=_run, args=(folder, list(map(str, arguments)), logs, prepare))
        process.start()
        process.join(600)  # The deadline only keeps a failure from hanging.
        process.kill()
        streams = {name: Path(logs, name).read_text() for name in ("stdout", "stderr")}
    return SimpleNamespace(returncode=process.exitcode, **streams)


def halfbyte(*arguments, cwd="."):
    """Like `support.halfbyte`, for a test that is not about how the process starts or ends."""
    return command(Path(cwd).absolute(), *arguments)


def signal_at_change(count, number):
    """For `prepare`: the process gets a signal just before it changes the disk for the `count`th time."""
    changes = itertools.count(1)

    def hook(event, arguments):
        is_change = event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and next(changes) == count:
            os.kill(os.getpid(), number)

    sys.addaudithook(hook)


def _run(folder, arguments, logs, prepare):
    from halfbyte._cli import main

    os.chdir(folder)
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(Path(logs, name), os.O_WRONLY | os.O_CREAT), descriptor)
    # Whoever started the tests may have had these ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    sys.argv[1:] = arguments
    if prepare:
        prepare()
    main()
