"""Values as JSON for models, people and other programs, and that JSON coming back."""
