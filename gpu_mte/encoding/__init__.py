"""Target encoding. docs/architecture.md shows how the modules fit together."""
