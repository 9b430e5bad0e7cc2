"""Pure jitted functions: the solve, the cascade, self-paced rounds and feature selection."""
