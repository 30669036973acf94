"""From one version's files and settings to sessions that are checked, warm and queued."""
