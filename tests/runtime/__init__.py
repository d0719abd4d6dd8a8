"""csrc/runtime and torch_xla/_execution: cuts, programs, caches and errors."""
