"""Any visual question set, answered from captions alone."""
