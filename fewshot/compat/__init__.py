"""Every use of a private part of torch or Lightning that changes what they do. Each has a test."""
