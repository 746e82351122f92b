from typing import Annotated

import typer

import halfbyte
from halfbyte._cli import options
from halfbyte._cli.options import option
from halfbyte._cli.output import print_json, print_summary
from halfbyte._console import diverted_output


def command(
    config: options.RunFile = None,
    model: options.Model = None,
    data: options.Data = None,
    reward: options.Reward = None,
    environment: options.Environment = None,
    tools: options.Tools = None,
    environment_factory: options.EnvironmentFactory = None,
    recipe: options.Recipe = None,
    device: options.Device = None,
    steps: Annotated[int | None, option("--steps", "N", "RL steps in all. Default: 100.")] = None,
    prompts: Annotated[int | None, option("--prompts", "N", "Prompts in a step. Default: 32.")] = None,
    group: Annotated[int | None, option("--group", "N", "Rollouts of each prompt. Default: 8.")] = None,
    max_tokens: options.MaxTokens = None,
    lr: Annotated[float | None, option("--lr", "X", "The learning rate. Default: 1e-6.")] = None,
    seed: options.Seed = None,
    max_staleness: options.MaxStaleness = None,
    save_every: Annotated[
        int | None, option("--save-every", "N", "Save every N steps, as well as every 15 minutes.")
    ] = None,
    out: options.Out = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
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
    arguments = {name: value for name, value in locals().items() if name != "json" and value is not None}
    with diverted_output():
        summary = halfbyte.train(**arguments)
    if json:
        print_json(summary)
    else:
        print_summary(summary)
