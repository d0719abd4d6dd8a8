"""Upstream's import for the `xla://` init method, which importing torch_xla registers here."""
