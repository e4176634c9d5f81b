"""One DataModule for each source of data."""
