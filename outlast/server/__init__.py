"""The local Temporal server: finding or installing the program, and one background process for each home."""
