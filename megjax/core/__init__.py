"""What every operator family shares: primitives, transformations and algorithm choice."""
