"""Input that is valid but probably a mistake. These modules find it and word the warning; they change no number."""
