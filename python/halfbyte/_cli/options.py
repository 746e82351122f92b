"""The flags that several commands share. None stands for "not given", so that a config file can decide."""

from typing import Annotated, Any

import typer


def option(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, show_default=False)


RunFile = Annotated[
    str | None,
    typer.Argument(metavar="[RUN.toml]", help="Settings; flags override them.", show_default=False),
]
Model = Annotated[
    str | None, option("--model", "M", "A Hugging Face folder or hub id, a checkpoint or an adapter.")
]
Data = Annotated[str | None, option("--data", "F", "Prompts: a file, a glob or a hub dataset.")]
Reward = Annotated[
    list[str] | None,
    option("--reward", "R", "math (the default), exact, or file.py:function; several add up."),
]
Environment = Annotated[str | None, option("--environment", "E", "file.py:Class, for multi-turn episodes.")]
Tools = Annotated[
    list[str] | None, option("--tools", "T", "file.py:function, for the model to call; may be repeated.")
]
EnvironmentFactory = Annotated[
    str | None, option("--environment-factory", "E", "file.py:Class, whose methods are tools, as in TRL.")
]
Recipe = Annotated[
    str | None,
    option(
        "--recipe",
        "R",
        "auto, nvfp4, nvfp4-a16, nvfp4-baseline, mxfp8, bf16 or fp32. Default: the model's own, or nvfp4.",
    ),
]
Lora = Annotated[
    int | None,
    option("--lora", "RANK", "Train a low-rank adapter, and freeze the rest. See [lora] for more."),
]
Device = Annotated[str | None, option("--device", "D", "auto (the default), cpu or cuda.")]
MaxTokens = Annotated[int | None, option("--max-tokens", "N", "The longest response. Default: 1024.")]
Temperature = Annotated[float | None, option("--temperature", "X", "0 is greedy. Default: 1.")]
Seed = Annotated[int | None, option("--seed", "N", "Decides every random choice. Default: 0.")]
MaxStaleness = Annotated[
    int | None, option("--max-staleness", "N", "How many updates old a trained token may be. Default: 0.")
]
Epochs = Annotated[float | None, option("--epochs", "X", "In place of --steps: passes over the data.")]
SaveEvery = Annotated[
    int | None, option("--save-every", "N", "Save every N steps, as well as every 15 minutes.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")]
Out = Annotated[str | None, option("--out", "DIR", "The run's folder. Default: a new one under runs/.")]
Set = Annotated[list[str] | None, option("--set", "SECTION.KEY=VALUE", "Any other setting; may be repeated.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
