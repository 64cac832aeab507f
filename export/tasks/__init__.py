"""What a model is for: each task traces it, says what to feed it, and runs its reference."""
