"""One run, from its inputs to its summary."""

import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from halfbyte._cluster.engine import AnyEngine, TrainerLost
from halfbyte._cluster.session import RaySession
from halfbyte._config import Config
from halfbyte._config.files import check_storable, saved_sections, to_toml
from halfbyte._console import Progress
from halfbyte._errors import InputError
from halfbyte._interrupts import watched_interrupts
from halfbyte._model import ModelFiles, describe
from halfbyte._plan import describe_plan, warn_of_a_small_cache
from halfbyte._records import to_json, write_atomically
from halfbyte._training import checkpoints, precision
from halfbyte._training.callbacks import Callback, Step, call_back
from halfbyte._training.card import model_card
from halfbyte._training.distill import Distillation
from halfbyte._training.exchange import Group
from halfbyte._training.fingerprints import Fingerprints
from halfbyte._training.folder import RunFolder
from halfbyte._training.inputs import Inputs
from halfbyte._training.method import Method
from halfbyte._training.reinforcement import Reinforcement
from halfbyte._training.sft import Sft
from halfbyte._training.signals import StopSignals
from halfbyte._training.summary import summarize
from halfbyte._training.trackers import check_trackers, open_trackers

_log = logging.getLogger("halfbyte")

METHODS: dict[str, type[Method]] = {"rl": Reinforcement, "sft": Sft, "distill": Distillation}

_OpenEngine = Callable[[Config, ModelFiles, int], AbstractContextManager[AnyEngine]]


@watched_interrupts(may_exit=False)
def run(
    config: Config,
    folder: RunFolder,
    *,
    resume: bool = False,
    notes: Mapping[str, Any] = {},
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Trains in a folder that the caller holds, and returns the summary, to which `notes` are added."""
    signals, kind = StopSignals(), METHODS[config.run.method]
    for warning in kind.warnings(config):
        _log.warning(warning)
    check_trackers(config)
    check_storable(config)
    folder.refuse_as_inputs(config)
    # Once: a restart must see the same rows, and a generator has no second turn.
    inputs = kind.load_inputs(config)
    if config.run.epochs:
        steps = kind.steps_in(config.run.epochs, len(inputs.data.rows), config.native["rl"]["prompts"])
        config = config.with_native("rl", steps=max(steps, 1))
    fingerprints = Fingerprints(config, inputs)

    def attempt(open_engine: _OpenEngine, resume: bool, **more: int) -> dict[str, Any]:
        nonlocal config
        with ExitStack() as stack:
            method = kind(config, inputs, stack)
            driver = _Driver(
                config, method, callbacks, inputs, fingerprints, folder, open_engine, stack, signals, resume
            )
            config = driver.config  # A restart keeps the recipe.
            stack.enter_context(signals)
            driver.train()
            return driver.finish({**notes, **more})

    if not config.cluster.address:
        summary = attempt(_open_engine, resume)
    else:
        with RaySession(config, folder) as session:
            for restarts in itertools.count():
                try:
                    summary = attempt(session.open_engine, resume or restarts > 0, restarts=restarts)
                    break
                except TrainerLost as loss:
                    signals.pass_on()  # A run that was told to stop does not start again.
                    session.allow_restart(loss)
    signals.pass_on()
    return summary


def _open_engine(config: Config, files: ModelFiles, longest_prompt: int) -> AbstractContextManager[AnyEngine]:
    return nullcontext(files.open_engine(config, training=True, longest_prompt=longest_prompt))


class _Driver:
    def __init__(
        self,
        config: Config,
        method: Method,
        callbacks: Sequence[Callback],
        inputs: Inputs,
        fingerprints: Fingerprints,
        folder: RunFolder,
        open_engine: _OpenEngine,
        stack: ExitStack,
        signals: StopSignals,
        resume: bool,
    ) -> None:
        """Checks all that it can before it loads the weights, and writes nothing until they have loaded."""
        self._folder, self._signals = folder, signals
        self._steps: int = config.native["rl"]["steps"]
        self._has_warned: set[str] = set()
        self._method, self._callbacks = method, callbacks
        files = inputs.files
        self._evaluates = inputs.held_out is not None
        self._stopped_early = False

        longest = method.longest_prompt
        planned = checkpoints.planned_state_bytes(method.engine_config(config), files, longest)
        folder.tidy()
        checkpoints.check_disk(folder, config, files, planned)
        config, files = precision.settle(config, files, method, folder, resume)
        self.config, self._files = config, files
        self._engine = engine = stack.enter_context(open_engine(method.engine_config(config), files, longest))
        checkpoints.check_disk(folder, config, files, engine.state_bytes)
        _log.info(f"{config.model_name}: {describe(engine)}")
        _log.info(f"memory plan: {describe_plan(engine.plan)}")
        warn_of_a_small_cache(config, engine.plan)
        fingerprints.add_kernels(engine.gpu_kernels)
        self._loop = loop = method.start(engine)
        if resume:
            checkpoints.resume(loop, folder, fingerprints)
        if loop.steps_taken > self._steps:
            raise InputError(f"the run has taken {loop.steps_taken} steps already; raise --steps above that")

        folder.rewind(loop.steps_taken)
        write_atomically(folder.config, to_toml(saved_sections(config)))
        precision.record(config, files, folder)
        self._saver = checkpoints.Saver(loop, folder, files, fingerprints, config)
        self._track = stack.enter_context(open_trackers(config, folder.path, loop.steps_taken))

    def train(self) -> None:
        step, turns = self._loop.steps_taken, 0
        try:
            with Progress("step", self._steps, start=step, shown=self.config.log.progress) as progress:
                self._evaluate_if_due(step)
                while step < self._steps and (not self._signals.received or self._loop.is_updating):
                    events = self._method.step()
                    if events.turns:
                        turns += len(events.turns)
                        progress.relabel(f"{turns:,} replies")
                    if (update := events.update) is not None:
                        row, groups = self._method.take_step(update, events.trained)
                        step = row["step"]
                        self._record(row, groups)
                        progress.update(
                            step, self._method.progress_line(row), always=step in (1, self._steps)
                        )
                        self._saver.save_if_due(step)
                        self._evaluate_if_due(step)
                    self._saver.settle(wait=False)
        except TrainerLost:
            raise
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self._signals.received:
                raise  # A second Ctrl-C does not wait for a checkpoint. A callback's own does.
            try:
                self._saver.settle(wait=True)
            except (InputError, TrainerLost) as unsaved:
                # The same failure, with what became of the checkpoint.
                if isinstance(error, InputError) and str(error) in str(unsaved):
                    raise unsaved from None
            else:
                if step == self._loop.steps_taken and not self._loop.is_updating:
                    self._saver.salvage()
            raise

    def finish(self, notes: Mapping[str, Any]) -> dict[str, Any]:
        step, run, folder = self._loop.steps_taken, self.config.run, self._folder
        self._saver.save()
        self._saver.settle(wait=True)
        is_finished = step == self._steps and not self._signals.received
        summary = summarize(folder, self.config, self._files, self._engine, is_finished) | {
            **self._method.notes,
            **notes,
        }
        if self._stopped_early:
            summary["stopped_early"] = True
        if run.keep_best and (best := checkpoints.best_checkpoint(folder, run.measure)):
            path, evaluation = best
            summary |= {
                "best": str(path),
                "best_step": evaluation["step"],
                "eval_best": evaluation[run.measure],
            }
        if is_finished and run.save_model:
            card = model_card(self.config, summary)
            summary["model"] = str(folder.save_model(self._engine, self._files, self.config, card))
        if not is_finished:
            saved = (
                "saved, so --resume continues from there" if run.save_checkpoints and step else "not saved"
            )
            _log.warning(f"stopped after step {step} of {self._steps}, which is {saved}")
        write_atomically(folder.summary, to_json(summary, indent=2) + "\n")
        return summary

    def _record(self, row: dict[str, Any], groups: Sequence[Group]) -> None:
        """The step is logged though a callback raises, since its checkpoint follows."""
        try:
            saves, stops = call_back(self._callbacks, Step(row, groups, self._folder), row)
        finally:
            self._folder.metrics.append([row])
            if shown := groups[: self.config.log.samples]:
                self._folder.samples.append(
                    {"step": row["step"], **self._method.record(group)} for group in shown
                )
            self._track("train", row)
        self._warn_about(row)
        if saves:
            self._saver.save(is_asked_for=True)
        if stops and row["step"] < self._steps:
            _log.info(f"a callback has ended the run after step {row['step']} of {self._steps}")
            self._steps, self._stopped_early = row["step"], True

    def _warn_about(self, row: Mapping[str, Any]) -> None:
        """Each of these is said once; the metrics go on counting."""
        troubles = {
            "the sampler's and the trainer's log-probs differ (logprob_diff_max)": (
                row.get("tokens_checked", 0) > 0 and row["logprob_diff_max"] != 0  # As is one that is NaN.
            ),
            "a gradient was not finite, so its update was skipped (updates_skipped)": row["updates_skipped"]
            > 0,
            "every group's rewards were equal, so the step had nothing to learn from (dead_groups)": (
                row.get("dead_groups") == self.config.native["rl"]["prompts"]
                and not math.isnan(row["reward"])
            ),
        }
        for trouble, is_present in troubles.items():
            if is_present and trouble not in self._has_warned:
                self._has_warned.add(trouble)
                _log.warning(f"step {row['step']}: {trouble}")

    def _evaluate_if_due(self, step: int) -> None:
        every, folder = self.config.eval.every, self._folder
        is_scheduled = self.config.eval.at_start if step == 0 else every > 0 and step % every == 0
        is_due = is_scheduled or step == self._steps
        completions = folder.eval_samples_of(step)
        if not self._evaluates or not is_due or completions.exists():
            return

        def should_stop() -> bool:
            self._saver.settle(wait=False)  # A checkpoint need not wait for a long evaluation to count.
            return bool(self._signals.received)

        result = self._method.evaluate(step, completions, should_stop)
        if result is not None:
            folder.evaluations.append([{"step": step, **result}])
            self._track("eval", {"step": step, **result})
            _log.info(f"held out, at step {step}: {self._method.evaluation_line(result)}")
            self._saver.save_if_best(result)
        self._loop.restart_clock()
