"""Tables, comparisons and reports of finished runs."""
