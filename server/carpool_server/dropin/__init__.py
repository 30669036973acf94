"""Other servers' config files, flags and metrics, for those who move from them."""
