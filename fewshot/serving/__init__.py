"""Using a learner on new files: what `fewshot predict` and `fewshot export` are made of."""
