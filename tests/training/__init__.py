"""torch_xla/_training, through `xm` and the loaders."""
