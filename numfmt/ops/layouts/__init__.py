"""How a prepared weight lies in memory, for each kind of kernel."""
