"""The instruments that studies share: attribution, ablation, patching and steering."""
