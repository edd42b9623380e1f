"""The data of a fit, and how each kind of data is contracted with factors."""
