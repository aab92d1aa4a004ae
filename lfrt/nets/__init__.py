"""The PyTorch networks as their papers state them, with their weights and training."""
