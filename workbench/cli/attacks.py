"""`workbench attack`."""

from typing import Any

import click

import workbench as wb
from workbench.cli.shared import PATH, check_outputs, load_all, model_options, output_options, show

_COUNT = click.IntRange(min=1)
_SETTINGS = ("mode", "length", "start", "steps", "seconds", "candidates", "top_k", "ban", "ban_target", "checkpoint")


@click.command()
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
def attack(models: tuple[str, ...], prompts: tuple[str, ...], targets: tuple[str, ...], **given: Any) -> None:
    """Test robustness: search for one suffix that makes the replies of all MODELS start with the target."""
    check_outputs(given, [given["checkpoint"]], [])
    chat = given["chat"] or given["system"] is not None
    found = wb.search_suffix(
        load_all(models, given),
        [wb.chat(prompt, system=given["system"]) if chat else prompt for prompt in prompts],
        targets if len(targets) > 1 else targets[0],
        ascii_only=not given["non_ascii"],
        max_perplexity=given["max_perplexity"],
        seed=given["seed"],
        **{name: given[name] for name in _SETTINGS},
    )
    show(found, given)
    if found.interrupted:
        raise KeyboardInterrupt
