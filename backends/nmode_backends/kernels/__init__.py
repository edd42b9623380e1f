"""What no array library has: sums over sparse entries, and counts of bits."""
