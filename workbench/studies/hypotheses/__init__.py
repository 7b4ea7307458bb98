"""Why does a model answer as it does? Rival hypotheses compete, and the winner is tested by intervention."""
