import io
import sys
from typing import Annotated

import typer

from halfbyte._cli import options
from halfbyte._cli.options import option
from halfbyte._cli.output import print_json
from halfbyte._console import printable
from halfbyte._errors import InputError


def command(
    prompts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROMPT]...", help="By default, standard input.", show_default=False),
    ] = None,
    model: options.Model = None,
    prompt: Annotated[list[str] | None, option("--prompt", "TEXT", "A prompt; may be repeated.")] = None,
    data: options.Data = None,
    samples: Annotated[
        int, typer.Option(min=1, max=4096, metavar="N", help="Completions of each prompt.")
    ] = 1,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    seed: options.Seed = None,
    recipe: options.Recipe = None,
    device: options.Device = None,
    set: options.Set = None,
    json: options.Json = False,
) -> None:
    """Sample completions from a model."""
    from halfbyte._config import load_config
    from halfbyte._config.config import is_given
    from halfbyte._model import ModelFiles
    from halfbyte._training.inputs import check_prompts, load_prompts, prompts_of

    flags = {"model": model, "data": data, "recipe": recipe, "device": device}
    config = load_config(
        None, flags | {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}, set or ()
    )
    texts = [*(prompts or []), *(prompt or [])]
    if is_given(config.data.source) and texts:
        raise InputError("prompts were given both as arguments and with --data; use one or the other")
    files = ModelFiles.find(config)
    if is_given(config.data.source):
        asked = load_prompts(config.data, files)
    else:
        asked = prompts_of(texts or [_standard_input()], config.data, files)
    check_prompts(asked, files)
    config, files = files.calibrated(config, asked.token_ids)
    engine = files.open_engine(config, training=False)

    repeated = [tokens for tokens in asked.token_ids for _ in range(samples)]
    rollouts = engine.generate(repeated, config.settings.sampling, config.native["rl"]["seed"])
    completions = [
        {
            "prompt": asked.rows[index // samples].prompt,
            "text": files.decode_reply(rollout.response),
            "tokens": rollout.response,
            "logprobs": rollout.log_probs.tolist(),
            "truncated": rollout.truncated,
        }
        for index, rollout in enumerate(rollouts)
    ]
    if json:
        print_json({"completions": completions})
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack what the model wrote.
        text = "\n\n".join(str(c["text" if files.tokenizer else "tokens"]) for c in completions)
        print(printable(text) if sys.stdout.isatty() else text)


def _standard_input() -> str:
    text = "" if sys.stdin.isatty() else sys.stdin.read().removesuffix("\n")
    if not text:
        raise InputError("no prompt was given; pass one as an argument, on standard input, or with --data")
    return text
