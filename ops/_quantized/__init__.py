"""Quantised weights: their codes, their packed format, and the product with them."""
