"""Methods that use the unlabelled queries too. They have no training of their own."""
