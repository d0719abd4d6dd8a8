"""Jobs: starting their ranks, and how a rank finds the others."""
