"""From columns to codes. Stored pipelines name the modules of the public keys, so those must not move."""
