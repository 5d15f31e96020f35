"""The rules that the loops and `Request` take as keywords, such as `bad_words`."""
