"""This process's devices, and the start of their runtime."""
