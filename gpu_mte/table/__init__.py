"""`TableEncoder`: a raw frame in, and an all-numeric one out."""
