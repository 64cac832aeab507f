"""A stateless model's inputs: named arrays and images."""
