"""The operators' web pages. They call the same functions as the commands."""
