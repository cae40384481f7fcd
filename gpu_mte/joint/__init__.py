"""`JointEncoder`: one additive model of the target over all keys, words and numbers."""
