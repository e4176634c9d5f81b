"""Turning stored items and random numbers into episodes and batches."""
