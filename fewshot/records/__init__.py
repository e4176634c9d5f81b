"""What a checkpoint records of a learner and of its run."""
