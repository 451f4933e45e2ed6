"""Values that every layer shares: permutations, boxes, array descriptions, errors."""
