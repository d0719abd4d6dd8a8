"""csrc/collectives, against gloo and arithmetic."""
