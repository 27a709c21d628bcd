"""Running tasks on the harness, with every reply stored as it arrives."""
