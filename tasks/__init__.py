"""The tasks. Each has one module or package with its settings, generator, exact solver, shortcuts and slices."""
