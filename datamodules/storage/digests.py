"""Short digests, for fingerprints and cache names."""

import hashlib


def digest_of(*parts: bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for i, part in enumerate(parts):  # Joining them would copy a whole data set.
        digest.update(b"\0" if i else b"")
        digest.update(part)
    return digest.hexdigest()[:16]
