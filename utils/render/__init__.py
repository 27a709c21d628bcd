"""One kind of table, with one renderer for each format. The HTML one is in the report."""
