"""Between text and tokens: the tokenizer, the chat template and the stream of a reply."""
