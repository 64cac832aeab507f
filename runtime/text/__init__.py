"""Text in and out: the tokenizer, the streaming detokenizer, grammars, and a chat's prompt and reply."""
