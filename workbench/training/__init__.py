"""The training loop, its checkpoint, and fine-tuning."""
