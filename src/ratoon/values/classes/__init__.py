"""How a stored object finds its class again, and meets one that has changed."""
