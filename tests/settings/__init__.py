"""torch_xla/_settings and csrc/runtime/settings.cpp."""
