"""Adversarial suffixes, as a robustness test of local models."""
