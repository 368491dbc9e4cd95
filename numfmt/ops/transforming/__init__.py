"""Running a function of dense arrays on packed ones."""
