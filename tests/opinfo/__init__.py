"""Runs PyTorch's own OpInfo database on the device, against CPU eager."""
