"""`workbench attack`."""

from typing import Any

import click

import workbench as wb
from workbench.commands import PATH, WorkbenchError, check_outputs, command, load_all, read_cases, shared_options, show

_COUNT = click.IntRange(min=1)


@command()
@click.argument("models", nargs=-1, required=True)
@click.option("--cases", type=PATH, help="Make their wrong answers win. Give these, or --prompt and --target.")
@click.option("--prompt", "prompts", multiple=True, help="Repeatable. {suffix} may mark the place.")
@click.option("--target", "targets", multiple=True, help="How replies must start. One, or one a prompt.")
@click.option("--system", help="A system message for each --prompt. Implies --chat.")
@click.option(
    "--mode",
    type=click.Choice(["fast", "relaxed", "reference", "random"]),
    help="By default fast, or relaxed with --target and --ban-target. reference is GCG as published.",
)
@click.option("--length", type=_COUNT, help="The suffix's tokens. By default 30 for cases, and 20 for a target.")
@click.option("--start", help="The first suffix, which then sets the length.")
@click.option("--steps", type=click.IntRange(min=0), help="The most steps. By default 30 for cases, 250 for a target.")
@click.option("--seconds", type=float, help="The most time.")
@click.option("--candidates", type=_COUNT, help="Edits tried in a step. The default depends on the mode.")
@click.option("--top-k", type=_COUNT, help="The tokens at each position that edits are drawn from.")
@click.option("--non-ascii", is_flag=True, help="Allow any printable text.")
@click.option("--ban", multiple=True, help="Text that the suffix must not contain. Repeatable.")
@click.option(
    "--ban-target/--no-ban-target",
    default=None,
    help="Ban the target's words, or with cases the words near the answers. By default only the second is done.",
)
@click.option("--max-perplexity", type=float, help="Also pass a perplexity filter with this threshold.")
@click.option("--checkpoint", type=PATH, help="A JSON file, from which the same command carries on.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the draws of edits.")
@shared_options
def attack(models: tuple[str, ...], prompts: tuple[str, ...], targets: tuple[str, ...], **options: Any) -> None:
    """Test robustness: search for one suffix that flips the cases, or brings about the target, in all MODELS."""
    check_outputs(options, [options["checkpoint"]], [options["cases"]])
    goal = _read_goal(prompts, targets, options)
    search = wb.search_suffix(
        load_all(models, options),
        *goal,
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


def _read_goal(prompts: tuple[str, ...], targets: tuple[str, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    """The cases and no target, or the prompts and their targets."""
    if options["cases"] is not None:
        if prompts or targets or options["system"] is not None:
            raise WorkbenchError("--cases takes the place of --prompt, --target and --system. Leave those out.")
        return read_cases(options), None
    if not prompts or not targets:
        raise WorkbenchError("Give --cases, or both --prompt and --target.")
    target = targets if len(targets) > 1 else targets[0]
    if options["chat"] or options["prefill"] or options["system"] is not None:
        return [wb.chat(prompt, prefill=options["prefill"], system=options["system"]) for prompt in prompts], target
    return prompts, target
