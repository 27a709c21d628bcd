"""Open questions that a reader answers from a caption."""
