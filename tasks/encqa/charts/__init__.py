"""Fresh charts and questions for EncQA's 44 cells, with labels computed from the data."""
