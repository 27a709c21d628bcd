"""What a caption covers, and what it invents."""
