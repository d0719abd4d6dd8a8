"""Compares seeded programs of several ops, and their gradients, with CPU eager."""
