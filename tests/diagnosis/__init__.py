"""torch_xla/_diagnosis and csrc/runtime/diagnosis."""
