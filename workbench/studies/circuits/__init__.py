"""Circuits, their faithfulness, and what their units respond to in terms of the task.

Start at `search.py` for `wb.circuit`, and at `explaining.py` for `wb.explain`. Each tells its method at the top.
"""
