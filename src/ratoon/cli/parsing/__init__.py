"""From the words of a command line to apps, threads and values."""
