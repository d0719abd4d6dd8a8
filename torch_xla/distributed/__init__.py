"""The `xla` process group, process launching and device loaders."""
