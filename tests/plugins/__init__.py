"""torch_xla/_plugins, with stand-ins for the hardware."""
