"""torch_xla/_torch_patches."""
