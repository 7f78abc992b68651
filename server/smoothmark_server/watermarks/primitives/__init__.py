"""Building blocks of the schemes: pseudorandom functions, permutations, n-gram handling and test statistics."""
