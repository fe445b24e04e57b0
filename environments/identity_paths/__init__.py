"""`identity-paths`: trace a read of a bucket through CloudTrail, and cut every path to it with the least change."""
