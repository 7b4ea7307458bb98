"""Diagnosis and repair, and what neurons mean: the atlas, labels and concepts."""
