"""From a request to the digest of everything that decides its binary."""
