"""Upstream's names, released names, and the frameworks that use them."""
