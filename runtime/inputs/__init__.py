"""What a model is given: named arrays, texts, images, and files of records."""
