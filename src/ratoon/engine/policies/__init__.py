"""What a node's options do."""
