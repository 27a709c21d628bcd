"""Any judge against any human ratings."""
