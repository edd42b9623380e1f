"""What all iterative fits share.

life_cycle    a call from its data to its model: options, Ctrl-C, warnings and the gradient
driver        the loop of sweeps, which alone decides when a fit has converged
blocks        the best factor of one mode while the others are held, under its constraints
"""
