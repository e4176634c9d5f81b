"""The checks that run before the first step, and the diagnosis of a step that fails."""
