"""`xla_model`, differentiable collectives, and the hook for torch.compile."""
