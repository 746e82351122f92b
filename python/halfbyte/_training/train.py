"""`halfbyte.train`."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from halfbyte._calibration import recipe_name
from halfbyte._config import Config, Overrides
from halfbyte._config.files import read_toml, saved_sections
from halfbyte._config.layers import CHOSEN_BY_AUTO, Layer, build_config, merge, read_layers
from halfbyte._config.sections import COMMANDS
from halfbyte._console import printed_logs
from halfbyte._errors import InputError
from halfbyte._rewards.settings import Reward
from halfbyte._tools.settings import Code
from halfbyte._training.callbacks import Callback, checked_callbacks
from halfbyte._training.driver import METHODS, run
from halfbyte._training.folder import RunFolder, fresh_folder_name

_log = logging.getLogger("halfbyte")

_Path = str | os.PathLike[str]


def train(
    config: _Path | None = None,
    *,
    model: _Path | None = None,
    data: Any = None,
    reward: Reward | Sequence[Reward] | None = None,
    environment: str | Callable[..., Any] | None = None,
    tools: Sequence[Code] | None = None,
    environment_factory: Code | Mapping[str, Code] | None = None,
    recipe: str | None = None,
    lora: int | None = None,
    device: str | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    prompts: int | None = None,
    group: int | None = None,
    max_tokens: int | None = None,
    lr: float | None = None,
    seed: int | None = None,
    max_staleness: int | None = None,
    save_every: int | None = None,
    out: _Path | None = None,
    resume: bool = False,
    ray: str | None = None,
    samplers: int | None = None,
    trainers: int | None = None,
    callbacks: Callback | Sequence[Callback] | None = None,
    set: Overrides = (),
) -> dict[str, Any]:
    """Runs reinforcement learning, as `halfbyte train` does, and returns what it writes to summary.json.

    Ctrl-C, SIGTERM and SIGHUP save a checkpoint first, and then take their usual course.

    Args:
        config: A TOML file of settings. The other arguments override it.
        model: A Hugging Face folder or hub id, or an adapter to go on from.
        data: Prompts: a file, a glob, a hub id, or a list of rows.
        reward: "math", "exact", "file.py:function" or a function; or a list of those.
        environment: The class of a multi-turn environment with `reset` and `step`, or "file.py:Class".
        tools: Functions that the model may call, or "file.py:function" for each, as TRL takes them.
        environment_factory: As in TRL: makes an object whose public methods are tools; or a dict of such.
        recipe: A preset, or "auto". By default the recipe that the model's folder records, or else "nvfp4".
        lora: The rank of a low-rank adapter, which trains while every other weight is frozen.
        device: "auto", "cpu" or "cuda".
        steps: RL steps in all.
        epochs: In place of `steps`: passes over the data, rounded up to whole steps.
        prompts: Prompts in a step.
        group: Rollouts of each prompt.
        max_tokens: The longest response.
        lr: The learning rate.
        seed: Decides the order of the prompts and every draw.
        max_staleness: How many updates old a trained token may be; 0 is synchronous.
        save_every: Steps between checkpoints, besides those that elapsed time brings.
        out: The run's folder. By default a new one under runs/.
        resume: Continues the run in `out`, under its saved settings and those given here.
        ray: Trains on Ray: the head's "host:port", "auto", or "local" for a private cluster on this machine.
        samplers: With `ray`, the workers that sample.
        trainers: With `ray`, the workers that train.
        callbacks: Functions that get each step, with its metrics and rollouts, and may log, save or
            stop. One that raises stops the run with a checkpoint.
        set: Any other setting, such as `{"algorithm.preset": "dapo"}`.
    """
    flags = {
        name: value
        for name, value in locals().items()
        if name not in ("config", "resume", "callbacks", "set")
    }
    return launch("rl", config, flags, set, resume, checked_callbacks(callbacks))


def launch(
    method: str,
    file: _Path | None,
    flags: Mapping[str, Any],
    overrides: Overrides,
    resume: bool,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Starts or resumes a run of any method."""
    if flags.get("steps") is not None and flags.get("epochs") is not None:
        raise InputError("give either --steps or --epochs")
    if flags.get("epochs") == 0:
        raise InputError("--epochs is 0; it must be above that")
    layers = read_layers(file, flags, overrides)
    out = merge(layers).get("run", {}).get("out")
    if resume and not out:
        raise InputError("--resume needs the run's folder; pass it with --out")
    if out and not isinstance(out, str | os.PathLike):
        raise InputError(f"run.out is {out!r}; it must be a folder's path")

    with printed_logs(), RunFolder(out or fresh_folder_name()) as folder:
        layers.append({"run.out": str(folder.path)})
        continues = resume and folder.is_run()
        if not continues:
            folder.refuse_if_used(
                "choose another --out" if resume else "add --resume, or choose another --out"
            )
        built = _resumed_config(folder, method, layers) if continues else _new_config(method, layers)
        _check_method(built.run.method, method)
        if (flags.get("samplers") or flags.get("trainers")) and not built.cluster.address:
            raise InputError(
                "--samplers and --trainers need a cluster; add --ray with its address, or --ray local"
            )
        return run(built, folder, resume=continues, callbacks=callbacks)


def _check_method(configured: str, method: str) -> None:
    if configured != method and configured in COMMANDS:
        raise InputError(
            f'these settings have run.method = "{configured}"; use `halfbyte {COMMANDS[configured]}`'
        )


def _new_config(method: str, layers: list[Layer]) -> Config:
    kind = METHODS[method]
    config = build_config([{"run.method": method, **kind.defaults}, *layers])
    if config.has_adapter and kind.adapter_lr and "lr" not in merge(layers).get("optimizer", {}):
        return config.with_native("optimizer", lr=kind.adapter_lr)
    return config


def _resumed_config(folder: RunFolder, method: str, layers: list[Layer]) -> Config:
    before = read_toml(folder.config)
    _check_method(before.get("run", {}).get("method", "rl"), method)
    folder.check_resumable()
    given, recipe = merge(layers).get("recipe", {}), before.get("recipe", {})
    settled: tuple[str, ...] = ()
    # Naming the run's preset again, or asking for calibration again, keeps its rounding.
    tokens = given.get("calibration_tokens", -1 if given.get("preset") == recipe.get("preset") else 0)
    if given.get("preset") == "auto":
        settled = tuple(f"recipe.{key}" for key in CHOSEN_BY_AUTO)
    elif tokens == -1 and recipe.get("calibration_tokens"):
        layers = [*layers, {"recipe.calibration_tokens": recipe["calibration_tokens"]}]
    layers = [{key: value for key, value in layer.items() if key not in settled} for layer in layers]
    config = build_config([*read_layers(folder.config, {}), *layers])
    if settled:
        name = recipe_name(config.native["recipe"])
        _log.info(f"a resumed run does not choose again, so its recipe stays {name}")
    was_truncated = before.get("algorithm", {}).get("importance") == "truncate"
    if was_truncated and "importance" not in merge(layers).get("algorithm", {}):
        # It was version 0.1's default, which naming the preset again must not change.
        config = config.with_native("algorithm", importance="truncate")
    prompts = before.get("rl", {}).get("prompts", config.native["rl"]["prompts"])
    if prompts != config.native["rl"]["prompts"] and (method == "sft" or config.run.epochs):
        raise InputError(
            f"this run counts its epochs in steps of {prompts} prompts, so --prompts cannot change; leave it "
            "out, or start a new run from its checkpoint with --model"
        )
    for name, section in saved_sections(config).items():
        for key, value in section.items():
            if (earlier := before.get(name, {}).get(key, value)) != value and name != "run":
                _log.warning(f"{name}.{key} was {earlier!r} in this run so far, and is now {value!r}")
    return config
