"""The notebooks and scripts behind the measurements."""
