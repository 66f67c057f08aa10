"""What every layer may use: errors, options, nested structures, tensor helpers, private PyTorch names."""
