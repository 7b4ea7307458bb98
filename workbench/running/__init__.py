"""Running a model on many sequences: packing, the runner, decoding, its arithmetic, and workers."""
