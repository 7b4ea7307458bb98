"""Whether two models were trained independently, judged from their weights and activations."""
