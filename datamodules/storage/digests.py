"""Short digests, for fingerprints and cache names."""

import hashlib


def digest_of(*parts: bytes | memoryview) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
