"""Faster equivalents of stock operations, with derivatives of every order and rules for `vmap`."""
