"""Modules that are private upstream, but that clients import."""
