"""torch_xla/_job: starting ranks, and losing them."""
