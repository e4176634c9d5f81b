"""What the lower layers may ask of a learner."""
