"""What users bring: cases and text. Nothing here imports torch."""
