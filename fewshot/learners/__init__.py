"""`MetaLearner`, and the base of each family of methods."""
