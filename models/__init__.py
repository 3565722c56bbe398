"""The report coders, their loss and the saved model."""
