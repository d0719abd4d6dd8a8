"""Tells the user why a program is slow, and whether the installation works."""


class PerformanceWarning(UserWarning):
    """The results are right, but come more slowly than they could."""
