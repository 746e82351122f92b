"""When a run saves, and which checkpoints it keeps. The engine writes each one, its manifest last."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._cluster.engine import TrainerLost
from halfbyte._config import Config
from halfbyte._errors import InputError
from halfbyte._model import ModelFiles
from halfbyte._owned import SavedFolder, remove_staged, staging_path
from halfbyte._records import check_free_space, writing
from halfbyte._training.fingerprints import Fingerprints
from halfbyte._training.folder import RunFolder

_log = logging.getLogger("halfbyte")


def saved_checkpoints(folder: RunFolder) -> list[Path]:
    """Those that are complete, oldest first."""
    return [saved.path for saved in folder.saved_checkpoints()]


def check_disk(folder: RunFolder, config: Config, files: ModelFiles, state_bytes: int) -> None:
    """An old checkpoint goes only once a new one is whole, so there is briefly one more than is kept."""
    run = config.run
    most = (
        min(run.keep_checkpoints + run.keep_best + 1, config.native["rl"]["steps"])
        if run.save_checkpoints
        else 0
    )
    count = max(most - len(saved_checkpoints(folder)), min(most, 1))
    model, rounding = files.trained_bytes(config), files.rounding_bytes(config)
    # An adapter's base is frozen, so its rounding is stored once.
    once = rounding if config.has_adapter and not folder.rounding.exists() else 0
    if not config.has_adapter:
        model, state_bytes = model + rounding, state_bytes + rounding
    needs = {folder.path: once + (model if run.save_model else 0)}
    # checkpoints/ may be a link to a larger disk.
    is_apart = folder.checkpoints.is_dir() and folder.checkpoints.stat().st_dev != folder.path.stat().st_dev
    place = folder.checkpoints if is_apart else folder.path
    needs[place] = needs.get(place, 0) + count * state_bytes
    for path, needed in needs.items():
        check_free_space(
            path,
            needed,
            f"the run, which saves {count} checkpoints of {state_bytes / 2**30:.2f} GiB and the model",
            "choose another --out, lower run.keep_checkpoints, "
            "or turn off run.save_checkpoints or run.save_model",
        )


def planned_state_bytes(config: Config, files: ModelFiles, longest_prompt: int) -> int:
    """A checkpoint's size before the weights load. A cluster's cards are unknown, so it gets the least."""
    is_local = not config.cluster.address
    capacity = _core.Capacity.free(config.settings) if is_local else _core.Capacity(False, 2**60, 0)
    try:
        lines = _core.plan(files.folder, config.settings, True, capacity, longest_prompt)["lines"]
    except InputError:
        return 0  # Opening the engine will say why.
    planned = sum(line["bytes"] for line in lines if line["name"].startswith("masters"))
    return planned if is_local else planned // 4  # From 12 bytes a parameter to a lean master's 3.


def resume(loop: _core.Loop, folder: RunFolder, fingerprints: Fingerprints) -> None:
    """Continues from the newest checkpoint. It never falls back to an older one unasked."""
    saved = saved_checkpoints(folder)
    if not saved:
        _log.info(f"{folder.path} has no checkpoint, so the run starts from the beginning")
        return
    for change in fingerprints.changes_since(saved[-1], folder.samples):
        _log.warning(f"this is no longer the same run: {change}")
    try:
        loop.resume(saved[-1])
    except InputError as error:
        fallback = f"move it away to resume from {saved[-2].name}" if len(saved) > 1 else "start a new run"
        raise InputError(f"cannot resume: {error}\nIf {saved[-1]} is damaged, {fallback}.") from None
    _log.info(f"resuming from {saved[-1]}")


def best_checkpoint(folder: RunFolder, measure: str) -> tuple[Path, dict[str, Any]] | None:
    """Among those whose steps were evaluated, with its evaluation. Of equals it is the earliest."""
    by_step = {int(path.name.split("-")[1]): path for path in saved_checkpoints(folder)}
    rows = [
        row for row in folder.evaluations.rows() if row["step"] in by_step and row.get(measure) is not None
    ]
    best = max(rows, key=lambda row: _merit(row, measure), default=None)
    return (by_step[best["step"]], best) if best else None


def _merit(evaluation: Mapping[str, Any], measure: str) -> float:
    return float(evaluation[measure]) * (1 if measure == "reward" else -1)


class Saver:
    def __init__(
        self,
        loop: _core.Loop,
        folder: RunFolder,
        files: ModelFiles,
        fingerprints: Fingerprints,
        config: Config,
    ) -> None:
        self._loop, self._folder, self._files, self._settings = loop, folder, files, config.run
        self._stop_token_ids = config.native["sampling"]["stop_token_ids"]
        self._last_step = loop.steps_taken
        self._last_time = time.monotonic()
        self._fingerprints = fingerprints
        self._staged: Path | None = None
        """Where a checkpoint is being written."""
        self._failure: InputError | None = None

    def save_if_due(self, step: int) -> None:
        every, minutes = self._settings.save_every, self._settings.save_minutes
        if (every and step % every == 0) or (minutes and time.monotonic() - self._last_time >= 60 * minutes):
            self.save()

    def save_if_best(self, evaluation: Mapping[str, Any]) -> None:
        """Call it once the last completed step's evaluation is in the log."""
        if self._settings.keep_best:
            self.settle(wait=True)
            measure = self._settings.measure
            best = best_checkpoint(self._folder, measure)
            if best is None or _merit(evaluation, measure) > _merit(best[1], measure):
                self.save()
            self._prune()

    def save(self, *, is_asked_for: bool = False) -> None:
        """Starts a checkpoint of the last completed step, which `settle` sees to its end."""
        step = self._loop.steps_taken
        if not (self._settings.save_checkpoints or is_asked_for) or step == self._last_step:
            return
        self.settle(wait=True)
        self._folder.sync()  # A checkpoint must never be ahead of the metrics.
        self._staged = staged = staging_path(self._path_of(step))
        with self._cleaning_up(), writing(self._path_of(step)):
            self._files.copy_tokenizer(staged)
            self._fingerprints.save(staged)
            self._loop.start_saving(staged)
        self._last_step, self._last_time = step, time.monotonic()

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
        if self._staged is None:
            return
        path = self._path_of(self._last_step)
        with self._cleaning_up(), writing(path):
            if not self._loop.is_saved(wait):
                return
            self._files.list_end_tokens(self._staged, self._stop_token_ids)
            SavedFolder(path).add(self._staged)
        self._staged = None
        if prune:
            self._prune()

    def _prune(self) -> None:
        best = best_checkpoint(self._folder, self._settings.measure) if self._settings.keep_best else None
        for old in self._folder.saved_checkpoints()[: -self._settings.keep_checkpoints]:
            if best and old.path == best[0]:
                continue
            try:
                old.discard()
            except OSError as error:  # Perhaps it was protected on purpose, and the run can go on.
                _log.warning(f"{old.path} is kept, since it cannot be deleted: {error.strerror}")

    def _path_of(self, step: int) -> Path:
        return self._folder.checkpoints / f"step-{step:06}"

    @contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if self._staged:
                remove_staged(self._staged)
            self._staged, self._failure = None, error
            raise self._explain(error) from None

    def _explain(self, failure: InputError) -> InputError:
        saved = saved_checkpoints(self._folder)
        state = f"--resume continues from {saved[-1]}" if saved else "there is no earlier checkpoint"
        return InputError(f"saving a checkpoint failed: {failure}\n{state}")
