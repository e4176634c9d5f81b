"""How tasks run: batched, traced or compiled, and the checks that this changes no answer."""
