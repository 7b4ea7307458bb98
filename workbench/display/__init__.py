"""Figures, and the explorer."""
