"""`tellback run`: plan the stages, get their replies, and hand them to the harness."""
