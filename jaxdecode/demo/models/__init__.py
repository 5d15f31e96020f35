"""The networks, and the loading of their weights, tokenizers and images."""
