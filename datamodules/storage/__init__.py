"""Files, the cache, downloads, and readers of images and tables."""
