"""Controls and simple baseline methods for comparison with the attacks."""
