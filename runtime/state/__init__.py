"""The KV cache and the convolution state: slots, steps and the prefix cache."""
