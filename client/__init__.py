"""The registry and its Flower `ClientApp`."""
