"""Reading and changing activations with PyTorch hooks. Nothing here knows of cases, families or tokenizers."""
