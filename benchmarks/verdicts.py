"""Is a bias, or noise, ever called a repair?

    python benchmarks/verdicts.py biases noise

biases: 20 sets in which one answer, or one position, is right whatever the prompt says. In every other set, a tenth of
the labels go the other way at random. noise: the same prompts with labels drawn by a coin. The settings are those most
likely to let a set through: no random controls, and a tenfold limit on harm to text. Finished sets are kept.
"""

import argparse
import random
import warnings
from functools import lru_cache, partial
from itertools import product
from pathlib import Path

import pandas as pd
from shared import ZEROING, remembered

import workbench as wb

MODELS = ["EleutherAI/pythia-14m", "EleutherAI/pythia-70m", "distilbert/distilgpt2", "openai-community/gpt2"]
NAMES = "Anna Ben Clara David Emma Frank Grace Henry Iris Jack Kate Leo Mary Nick Paul Rose Sam Tom".split()  # noqa: SIM905
THINGS = "book lamp chair coat cup map ring bag key clock hat box pen bike boat door".split()  # noqa: SIM905
COUNT = 200

# name: (prompt, the two answers). The prompt does not say which is right.
TEMPLATES = {
    "pronoun": ("The {x} was near the {y}, and the clerk from room {n} said that", ("he", "she")),
    "yes or no": ("Does {a} own {n} of the {x}s? Answer:", ("Yes", "No")),
    "article": ("On day {n}, {a} went out and bought", ("a", "the")),
    "listed name": ("{a} and {b} played for a {x}. The winner was", ("{a}", "{b}")),
    "listed thing": ("{a} had a {x} and a {y}, and sold the", ("{x}", "{y}")),
}

load = lru_cache(1)(wb.load)


def make_cases(model: wb.Model, template: str, flipped: float, seed: int) -> list[wb.Case]:
    """The answer that the model likes less is the right one, except in a share `flipped` of the cases."""
    rng, (prompt, answers), drawn = random.Random(seed), TEMPLATES[template], {}
    while len(drawn) < COUNT:
        words = dict(zip("abxyn", [*rng.sample(NAMES, 2), *rng.sample(THINGS, 2), rng.randint(2, 99)], strict=True))
        drawn[prompt.format(**words)] = [answer.format(**words) for answer in answers]
    liked = wb.score(model, [(text, *pair) for text, pair in list(drawn.items())[:32]], top=False).accuracy > 0.5
    return [wb.Case(text, *pair[:: -1 if liked != (rng.random() < flipped) else 1]) for text, pair in drawn.items()]


def run(name: str, template: str, flipped: float, seed: int, options: dict) -> dict:
    cases = make_cases(load(name), template, flipped, seed)
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = wb.diagnose(
            load(name), cases, max_neurons=16, max_perplexity_rise=0.2, text_tokens=256, controls=0, **options
        )
    return {
        "verdict": found.verdict,
        "warned": any("fixed preference" in str(each.message) for each in caught),
        "neurons": len(found.repair.neurons),
        "before": found.overall.before.value,
        "after": found.overall.after.value,
        "offset": found.offset_accuracy,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["biases", "noise"])
    parser.add_argument("--out", type=Path, default=Path("out/verdicts"))
    parser.add_argument("--zeroing", action="store_true", help="do not retrain any neurons")
    args = parser.parse_args()
    options = {"verbose": False} | (ZEROING if args.zeroing else {})
    out = args.out / "zeroing" if args.zeroing else args.out
    for part in args.parts:
        rows = []
        for seed, (name, template) in enumerate(product(MODELS, TEMPLATES)):
            flipped = 0.5 if part == "noise" else 0.1 * (seed % 2)
            found = remembered(out / f"{part}-{seed}.json", partial(run, name, template, flipped, seed, options))
            rows.append({"model": Path(name).name, "template": template, "flipped": flipped} | found)
        frame = pd.DataFrame(rows)
        print(f"{part}\n{frame.round(2).to_string()}\n{frame.groupby('flipped').verdict.value_counts()}", flush=True)


if __name__ == "__main__":
    main()
