"""What a file holds, and where: metadata only."""
