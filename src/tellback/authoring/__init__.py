"""Writing question sets, and auditing them and their readers."""
