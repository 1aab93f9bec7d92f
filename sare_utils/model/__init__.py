"""The model's part: load it, generate traces, and measure them."""
