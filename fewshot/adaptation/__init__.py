"""What one task is made of: objectives, the functional forward pass, inner optimisers and solvers."""
