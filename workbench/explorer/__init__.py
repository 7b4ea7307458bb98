"""The notebook app, `wb.explore`."""
