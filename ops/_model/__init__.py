"""Whole models and programs on our kernels."""
