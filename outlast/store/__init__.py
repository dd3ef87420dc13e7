"""Where runs are kept: a small key-value protocol, its adapters, and a run's journal on top. May import `core`."""
