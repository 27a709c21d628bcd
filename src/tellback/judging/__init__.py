"""What judges share: their agreement with human ratings, and their calibration."""
