"""The trainer (fit, rounds, epochs, steps), its batch loader and the linear baseline."""
