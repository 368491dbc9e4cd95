"""A language model as a client of the calibration engine."""
