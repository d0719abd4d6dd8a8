"""The code behind `xm` and the loaders: collectives, gradients, transfers and checkpoints."""
