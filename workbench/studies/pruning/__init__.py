"""Smaller models: pruning, sparsity, distillation, and what each costs."""
