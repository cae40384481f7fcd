"""Input and output: the one place where users' containers and types are told apart."""
