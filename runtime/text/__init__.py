"""Text in and out: the tokenizer, the streaming detokenizer and the chat template."""
