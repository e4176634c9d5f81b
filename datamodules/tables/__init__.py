"""From a file or a frame to a matrix: `files` and `raw` read it, `cells` parses it, and `format` encodes it."""
