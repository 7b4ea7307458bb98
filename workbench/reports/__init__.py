"""Notebooks run as reports: the run, its manifest, its page, and a rerun that checks it."""
