"""What is made of finished runs: calibration, comparison, reports and submissions."""
