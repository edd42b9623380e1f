"""Objects that stand for a tensor without holding its entries."""
