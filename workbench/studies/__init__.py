"""One folder for each study. A study uses the library only through `workbench`, its `toolkit` and its `commands`."""
