"""The kinds of node that ratoon ships."""
