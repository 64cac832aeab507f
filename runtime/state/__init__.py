"""The KV cache and the convolution state: slots, the prefix cache and device memory."""
