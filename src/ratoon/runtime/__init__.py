"""Running calls: recording, replaying, pausing and retrying them."""
