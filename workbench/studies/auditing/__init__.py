"""An audit: from two models to what changed, the training rows at fault and a tested repair."""
