"""What is in a source: its models, their versions, and the files that each one needs."""
