"""Reading the answer out of a reply. Start with `checks.py`, which gives the order of the rules. None needs a model."""
