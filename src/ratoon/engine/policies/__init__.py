"""What a node's options do. Each is code that the engine puts around an attempt, or asks after a failure."""
