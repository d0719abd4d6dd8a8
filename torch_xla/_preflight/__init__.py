"""`python -m torch_xla.preflight`: what a script would do on a GPU, found out without one."""
