from typing import Annotated

import typer

from halfbyte._cli import options
from halfbyte._cli.options import option
from halfbyte._cli.output import print_fields, print_json, recipe_in
from halfbyte._console import diverted_output


def command(
    config: options.RunFile = None,
    model: options.Model = None,
    data: options.Data = None,
    reward: options.Reward = None,
    environment: options.Environment = None,
    tools: options.Tools = None,
    environment_factory: options.EnvironmentFactory = None,
    samples: Annotated[
        int | None, option("--samples", "K", "Completions of each prompt. Default: 1.")
    ] = None,
    limit: Annotated[int | None, option("--limit", "N", "Take only the first N prompts.")] = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    seed: options.Seed = None,
    recipe: options.Recipe = None,
    device: options.Device = None,
    out: Annotated[
        str | None, option("--out", "DIR", "Where the completions go. Default: a new folder under runs/.")
    ] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Also evaluate the model in BF16.")] = False,
    set: options.Set = None,
    json: options.Json = False,
) -> None:
    """Measure avg@k and pass@k, with 95% confidence intervals."""
    from halfbyte._config import load_config
    from halfbyte._training.evaluation import estimates_in, evaluate_alone

    flags: dict[str, object] = {
        "model": model,
        "reward": reward,
        "environment": environment,
        "recipe": recipe,
        "device": device,
    }
    flags |= {"tools": tools, "environment_factory": environment_factory}
    own = {
        "source": data,
        "samples": samples,
        "limit": limit,
        "max_tokens": max_tokens,
        "temperature": temperature,
    }
    given = {**flags, "seed": seed, **{f"eval.{key}": value for key, value in own.items()}}
    with diverted_output():
        result = evaluate_alone(load_config(config, given, set or ()), out, compare)
    if json:
        print_json(result)
        return
    recipe = recipe_in(result)
    if result["kl_from_bf16"] is not None:
        recipe += f", {result['kl_from_bf16']:.3f} nats a token from BF16"
    estimates = estimates_in(result)
    for name, plain in estimates_in(result["bf16"]).items() if compare else ():
        estimates[name] = f"{estimates.get(name, '-')}; in BF16 {plain}"
    samples = result["rollouts"] / result["prompts"]
    times = "once" if samples == 1 else f"{samples:.4g} times"
    fields = {
        "Recipe": recipe,
        "Prompts": f"{result['prompts']:,}, sampled {times} each",
        **estimates,
        "Length": f"{result['length_mean']:,.1f} tokens; {result['truncated_fraction']:.1%} cut short",
    }
    if "tool_calls_mean" in result:
        fields["Tools"] = f"{result['tool_calls_mean']:.2f} calls a rollout; {result['tool_errors']:,} errors"
    if result["rewards_failed"]:
        fields["Failed"] = (
            f"{result['rewards_failed']:,} rewards ({result['rewards_failed_fraction']:.1%}), counted as 0"
        )
    print_fields(fields | {"Completions": result["completions"]})
