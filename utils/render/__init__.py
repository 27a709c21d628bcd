"""Tables as text, in each format."""
