"""Small tools, under the names that upstream gives them."""
