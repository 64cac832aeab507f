"""What `mdha doctor`, `inspect` and `bench` find."""
