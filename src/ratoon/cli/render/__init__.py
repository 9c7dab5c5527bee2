"""From threads, calls and questions to text on a terminal."""
