"""Images and clips, decoded as every back end should see them."""
