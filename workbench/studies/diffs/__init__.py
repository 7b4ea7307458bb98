"""What a fine-tune, a merge or an edit changed, found with no hint."""
