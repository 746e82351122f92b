from typing import Annotated

from halfbyte._cli import options
from halfbyte._cli.options import option
from halfbyte._cli.output import run_and_print


def command(
    config: options.RunFile = None,
    model: options.Model = None,
    data: options.Data = None,
    reward: options.Reward = None,
    environment: options.Environment = None,
    tools: options.Tools = None,
    environment_factory: options.EnvironmentFactory = None,
    recipe: options.Recipe = None,
    lora: options.Lora = None,
    device: options.Device = None,
    steps: Annotated[int | None, option("--steps", "N", "RL steps in all. Default: 100.")] = None,
    epochs: options.Epochs = None,
    prompts: Annotated[int | None, option("--prompts", "N", "Prompts in a step. Default: 32.")] = None,
    group: Annotated[int | None, option("--group", "N", "Rollouts of each prompt. Default: 8.")] = None,
    max_tokens: options.MaxTokens = None,
    lr: Annotated[
        float | None, option("--lr", "X", "The learning rate. Default: 1e-6, or 2e-5 with --lora.")
    ] = None,
    seed: options.Seed = None,
    max_staleness: options.MaxStaleness = None,
    save_every: options.SaveEvery = None,
    out: options.Out = None,
    resume: options.Resume = False,
    ray: Annotated[str | None, option("--ray", "ADDRESS", "Train on Ray: HOST:PORT, auto or local.")] = None,
    samplers: Annotated[
        int | None, option("--samplers", "N", "On Ray: sampling workers. Default: 1.")
    ] = None,
    trainers: Annotated[
        int | None, option("--trainers", "N", "On Ray: training workers. Default: 1.")
    ] = None,
    set: options.Set = None,
    json: options.Json = False,
) -> None:
    """Train a model by reinforcement learning."""
    run_and_print("rl", **locals())
