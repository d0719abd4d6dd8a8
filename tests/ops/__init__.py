"""csrc/ops and torch_xla/_rules, against CPU eager."""
