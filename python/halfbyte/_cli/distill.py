from typing import Annotated

from halfbyte._cli import options
from halfbyte._cli.options import option
from halfbyte._cli.output import run_and_print


def command(
    config: options.RunFile = None,
    model: options.Model = None,
    teacher: Annotated[
        str | None, option("--teacher", "T", "A model with the same tokenizer, or the student itself.")
    ] = None,
    data: options.Data = None,
    recipe: options.Recipe = None,
    lora: options.Lora = None,
    device: options.Device = None,
    steps: Annotated[int | None, option("--steps", "N", "Steps in all. Default: 100.")] = None,
    epochs: options.Epochs = None,
    prompts: Annotated[int | None, option("--prompts", "N", "Prompts in a step. Default: 32.")] = None,
    group: Annotated[int | None, option("--group", "N", "Rollouts of each prompt. Default: 1.")] = None,
    max_tokens: options.MaxTokens = None,
    max_staleness: options.MaxStaleness = None,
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
    """Bring a model closer to a teacher, on the model's own samples."""
    run_and_print("distill", **locals())
