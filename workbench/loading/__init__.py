"""Where a model comes from and where it goes: the hub, folders, new weights and TransformerLens."""
