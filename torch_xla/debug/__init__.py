"""Tools for seeing what the device did."""
