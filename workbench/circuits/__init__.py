"""Circuits, their faithfulness, and what their units respond to in terms of the task."""
