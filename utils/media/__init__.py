"""Images and clips, decoded as every backend should see them."""
