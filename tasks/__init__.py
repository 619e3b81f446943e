"""The problems. Each is one file with its settings, generator, exact solver, shortcuts and slices."""
