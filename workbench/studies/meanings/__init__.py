"""What neurons mean: the atlas, labels and concepts."""
