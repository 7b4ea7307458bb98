"""Numbers and text from a model: tasks, scores, generation, perplexity and intervals."""
