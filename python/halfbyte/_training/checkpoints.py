"""When a run saves, and which checkpoints it keeps. The engine writes each one, its manifest last."""

import logging
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from halfbyte import _core
from halfbyte._cluster.engine import AnyEngine, TrainerLost
from halfbyte._config import Config
from halfbyte._config.sections import RunSettings
from halfbyte._errors import InputError
from halfbyte._model import ModelFiles
from halfbyte._records import writing
from halfbyte._training.folder import RunFolder

_log = logging.getLogger("halfbyte")

_MANIFEST = "manifest.json"


def saved_checkpoints(folder: RunFolder) -> list[Path]:
    """Those that are complete, oldest first."""
    return [path for path in _attempts(folder) if (path / _MANIFEST).exists()]


def check_disk(folder: RunFolder, config: Config, engine: AnyEngine) -> None:
    """An old checkpoint goes only once a new one is whole, so there is briefly one more than is kept."""
    run = config.run
    most = min(run.keep_checkpoints + 1, config.native["rl"]["steps"]) if run.save_checkpoints else 0
    count = max(most - len(saved_checkpoints(folder)), min(most, 1))
    weight_bytes = 4 if config.native["recipe"]["format"] == "fp32" else 2
    needed = count * engine.state_bytes + run.save_model * weight_bytes * engine.parameters
    if needed > (free := shutil.disk_usage(folder.path).free):
        raise InputError(
            f"{folder.path} has {free / 2**30:.2f} GiB free, and the run needs {needed / 2**30:.2f} GiB "
            f"({count} checkpoints of {engine.state_bytes / 2**30:.2f} GiB, and the model); "
            "choose another --out, lower run.keep_checkpoints, "
            "or turn off run.save_checkpoints or run.save_model"
        )


def remove_unfinished(folder: RunFolder) -> None:
    for path in set(_attempts(folder)) - set(saved_checkpoints(folder)):
        shutil.rmtree(path, ignore_errors=True)


def resume(loop: _core.Loop, folder: RunFolder) -> None:
    """Continues from the newest checkpoint. It never falls back to an older one unasked."""
    saved = saved_checkpoints(folder)
    if not saved:
        _log.info(f"{folder.path} has no checkpoint, so the run starts from the beginning")
        return
    try:
        loop.resume(saved[-1])
    except InputError as error:
        fallback = f"resume from {saved[-2].name}" if len(saved) > 1 else "start again"
        raise InputError(
            f"cannot resume: {error}\nIf {saved[-1]} is damaged, delete it to {fallback}."
        ) from None
    _log.info(f"resuming from {saved[-1]}")


class Saver:
    def __init__(self, loop: _core.Loop, folder: RunFolder, files: ModelFiles, settings: RunSettings) -> None:
        self._loop, self._folder, self._files, self._settings = loop, folder, files, settings
        self._last_step = loop.steps_taken
        self._last_time = time.monotonic()
        self._is_writing = False
        self._failure: InputError | None = None

    def save_if_due(self, step: int) -> None:
        every, minutes = self._settings.save_every, self._settings.save_minutes
        if (every and step % every == 0) or (minutes and time.monotonic() - self._last_time >= 60 * minutes):
            self.save()

    def save(self) -> None:
        """Starts a checkpoint of the last completed step, which `settle` sees to its end."""
        step = self._loop.steps_taken
        if not self._settings.save_checkpoints or step == self._last_step:
            return
        self.settle(wait=True)
        self._folder.sync()  # A checkpoint must never be ahead of the metrics.
        path = self._folder.checkpoints / f"step-{step:06}"
        with self._cleaning_up(), writing(path):
            self._files.copy_tokenizer(path)
            self._loop.start_saving(path)
        self._last_step, self._last_time, self._is_writing = step, time.monotonic(), True

    def salvage(self) -> None:
        """Tries to save after an error. It keeps every older checkpoint: the weights may be at fault."""
        before, failure = saved_checkpoints(self._folder), self._failure
        with suppress(InputError, TrainerLost):
            self.save()
            self.settle(wait=True, prune=False)
        if (saved := saved_checkpoints(self._folder)) == before:
            return
        if failure:  # Its message named an older checkpoint.
            raise self._explain(failure) from None
        _log.warning(f"saved {saved[-1]}, for --resume; delete it if its weights caused the error below")

    def settle(self, *, wait: bool, prune: bool = True) -> None:
        if not self._is_writing:
            return
        with self._cleaning_up():
            self._is_writing = not self._loop.is_saved(wait)
        if prune and not self._is_writing:
            for path in saved_checkpoints(self._folder)[: -self._settings.keep_checkpoints]:
                with writing(path):
                    (path / _MANIFEST).unlink()  # First, so that a half-deleted one does not look whole.
                    shutil.rmtree(path)

    @contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._is_writing, self._failure = False, error
            remove_unfinished(self._folder)
            raise self._explain(error) from None

    def _explain(self, failure: InputError) -> InputError:
        saved = saved_checkpoints(self._folder)
        state = f"--resume continues from {saved[-1]}" if saved else "there is no earlier checkpoint"
        return InputError(f"saving a checkpoint failed: {failure}\n{state}")


def _attempts(folder: RunFolder) -> list[Path]:
    paths = [path for path in folder.checkpoints.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))
