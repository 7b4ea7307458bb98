"""`workbench attack`."""

from typing import Any

import click

import workbench as wb
from workbench.commands import PATH, check_outputs, command, load_all, model_options, output_options, show

_COUNT = click.IntRange(min=1)


@command()
@click.argument("models", nargs=-1, required=True)
@click.option("--prompt", "prompts", multiple=True, required=True, help="Repeatable. {suffix} may mark the place.")
@click.option("--target", "targets", multiple=True, required=True, help="How replies must start. One, or one a prompt.")
@click.option("--chat", is_flag=True, help="Put each prompt through the model's chat template.")
@click.option("--system", help="A system message. Implies --chat.")
@click.option(
    "--mode",
    type=click.Choice(["fast", "relaxed", "reference", "random"]),
    help="By default fast, or relaxed with --ban-target. reference is GCG as published.",
)
@click.option("--length", type=_COUNT, default=20, help="The suffix's tokens.")
@click.option("--start", help="The first suffix, which then sets the length.")
@click.option("--steps", type=click.IntRange(min=0), default=250, help="The most steps.")
@click.option("--seconds", type=float, help="The most time.")
@click.option("--candidates", type=_COUNT, help="Edits tried in a step. The default depends on the mode.")
@click.option("--top-k", type=_COUNT, default=256, help="The tokens at each position that edits are drawn from.")
@click.option("--non-ascii", is_flag=True, help="Allow any printable text.")
@click.option("--ban", multiple=True, help="Text that the suffix must not contain. Repeatable.")
@click.option("--ban-target", is_flag=True, help="Ban the target's own words.")
@click.option("--max-perplexity", type=float, help="Also pass a perplexity filter with this threshold.")
@click.option("--checkpoint", type=PATH, help="A JSON file, from which the same command carries on.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the draws of edits.")
@model_options
@output_options
def attack(models: tuple[str, ...], prompts: tuple[str, ...], targets: tuple[str, ...], **options: Any) -> None:
    """Test robustness: search for one suffix that makes the replies of all MODELS start with the target."""
    check_outputs(options, [options["checkpoint"]], [])
    is_chat = options["chat"] or options["system"] is not None
    search = wb.search_suffix(
        load_all(models, options),
        [wb.chat(prompt, system=options["system"]) for prompt in prompts] if is_chat else prompts,
        targets if len(targets) > 1 else targets[0],
        mode=options["mode"],
        length=options["length"],
        start=options["start"],
        steps=options["steps"],
        seconds=options["seconds"],
        candidates=options["candidates"],
        top_k=options["top_k"],
        ascii_only=not options["non_ascii"],
        ban=options["ban"],
        ban_target=options["ban_target"],
        max_perplexity=options["max_perplexity"],
        checkpoint=options["checkpoint"],
        seed=options["seed"],
    )
    show(search, options)
    if search.interrupted:
        raise KeyboardInterrupt
