"""When recorded work runs: cuts, step closures and the end of a process."""
