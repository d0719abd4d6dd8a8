"""Tiny models of other libraries, with default settings."""
