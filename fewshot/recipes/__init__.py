"""Objects as `class_path` and `init_args`: how a checkpoint describes a learner without pickling it."""
