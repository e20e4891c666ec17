"""All that imitates torch and torch_xla."""
