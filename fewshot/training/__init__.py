"""The outer loop: its optimiser, its log, its checkpoints, and evaluation."""
