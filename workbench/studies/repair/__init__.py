"""Diagnosis and repair: from failing cases to a tested edit of a few neurons."""
