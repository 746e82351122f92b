from typing import Annotated

from halfbyte._cli import options
from halfbyte._cli.options import option
from halfbyte._cli.output import run_and_print


def command(
    config: options.RunFile = None,
    model: options.Model = None,
    data: Annotated[
        str | None,
        option("--data", "F", "Chats, or prompts with completions: a file, a glob or a hub dataset."),
    ] = None,
    recipe: options.Recipe = None,
    lora: options.Lora = None,
    device: options.Device = None,
    epochs: Annotated[float | None, option("--epochs", "X", "Passes over the data. Default: 1.")] = None,
    steps: Annotated[int | None, option("--steps", "N", "In place of --epochs: steps in all.")] = None,
    prompts: Annotated[int | None, option("--prompts", "N", "Rows in a step. Default: 32.")] = None,
    max_tokens: Annotated[
        int | None, option("--max-tokens", "N", "Longer rows are left out. Default: 8192.")
    ] = None,
    lr: Annotated[
        float | None, option("--lr", "X", "The learning rate. Default: 2e-5, or 2e-4 with --lora.")
    ] = None,
    seed: options.Seed = None,
    save_every: options.SaveEvery = None,
    out: options.Out = None,
    resume: options.Resume = False,
    set: options.Set = None,
    json: options.Json = False,
) -> None:
    """Fine-tune a model on the assistant's turns in your data."""
    run_and_print("sft", **locals())
