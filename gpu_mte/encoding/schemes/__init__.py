"""Which rows a training row may use. A new one subclasses `Scheme`, and has a case in `training.choose_scheme`."""
