"""Where trials run: resources, nodes, Tune and the workers. Only this package knows Ray."""
