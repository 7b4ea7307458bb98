"""Smaller models: pruning, sparsity, and what each costs."""
