from collections.abc import Mapping
from typing import Annotated, Any

import typer

from halfbyte._cli import options
from halfbyte._cli.options import option
from halfbyte._cli.output import print_fields, print_json, print_table


def _gib(help: str) -> Any:
    return typer.Option(min=0.001, max=1e6, metavar="GIB", help=help, show_default=False)


def command(
    run_file: options.RunFile = None,
    model: options.Model = None,
    card: Annotated[
        str | None, option("--card", "C", "A GPU by name, such as h100, rtx-5090 or dgx-spark.")
    ] = None,
    device_memory: Annotated[float | None, _gib("The GPU's memory. Default: this machine's.")] = None,
    host_memory: Annotated[float | None, _gib("The host's. Default: 128 beside those two.")] = None,
    prompt_tokens: Annotated[
        int, typer.Option(min=1, max=1 << 24, metavar="N", help="The longest prompt.")
    ] = 1024,
    training: Annotated[bool, typer.Option("--training/--inference", help="What to plan for.")] = True,
    prompts: Annotated[int | None, option("--prompts", "N", "Groups in a step. Default: 32.")] = None,
    group: Annotated[int | None, option("--group", "N", "Rollouts of each prompt. Default: 8.")] = None,
    max_tokens: options.MaxTokens = None,
    max_staleness: options.MaxStaleness = None,
    recipe: options.Recipe = None,
    lora: options.Lora = None,
    device: options.Device = None,
    set: options.Set = None,
    json: options.Json = False,
) -> None:
    """Show each tensor's precision, size and place. It needs no GPU and no weights."""
    from halfbyte._config import load_config
    from halfbyte._plan import make_plan

    flags = {"model": model, "recipe": recipe, "device": device, "prompts": prompts, "group": group}
    config = load_config(
        run_file, flags | {"lora": lora, "max_tokens": max_tokens, "max_staleness": max_staleness}, set or ()
    )
    plan = make_plan(config, device_memory, host_memory, prompt_tokens, training=training, card=card)
    plan = {"model": config.model_name, "recipe": config.native["recipe"]["preset"]} | plan
    print_json(plan) if json else _print(plan)


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**27 else f"{count / 2**20:,.1f} MiB"


def _print(plan: Mapping[str, Any]) -> None:
    rows = ([line["name"], line["precision"], _size(line["bytes"]), line["place"]] for line in plan["lines"])
    print_table(rows, "<<><")
    used = f"{_size(plan['device_bytes'])} of {_size(plan['device_capacity'])}"
    fields = {"GPU" if plan["on_gpu"] else "Memory": used}
    if plan["offloaded_bytes"]:
        fields["Host"] = f"{_size(plan['offloaded_bytes'])} of {_size(plan['offload_capacity'])}"
    if "trainers" in plan:
        fields["Worker"] = f"the first of {plan['trainers']} trainers; --inference shows a sampler"
    else:
        fields["KV room"] = f"{plan['kv_room_tokens']:,} tokens, of which the run takes {plan['kv_tokens']:,}"
    if plan["quantized_to_fit"]:
        fields["To fit"] = f"auto takes {plan['quantized_to_fit']}; a run measures what that costs in KL"
    for row in plan["decode_speedups"]:
        fields[f"Decode, {row['batch']} x {row['context']:,} tokens"] = f"at best {row['speedup']:.2f}x BF16"
    print()
    print_fields(fields)
    if (
        plan["recipe"] not in ("bf16", "fp32")
        and min(row["speedup"] for row in plan["decode_speedups"]) < 1.3
    ):
        print("\nThe speed-up is small where attention and the KV cache, not the experts, are most of what a")
        print("step reads: in dense models, and at long context.")
