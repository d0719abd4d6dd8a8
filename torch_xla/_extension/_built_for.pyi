# The build writes this module.

TORCH: str
