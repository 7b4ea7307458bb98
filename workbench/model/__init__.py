"""A model: loading and saving it, its traced structure, its sites, and its tokens."""
