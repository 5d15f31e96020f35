"""What a trainer needs: the logprobs and entropy of given tokens, with gradients."""
