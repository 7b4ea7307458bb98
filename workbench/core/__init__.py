"""A model and how to run it."""
