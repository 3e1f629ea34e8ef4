"""What stands in for skipped work."""
