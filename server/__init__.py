"""The coordinator and its Flower `ServerApp`."""
