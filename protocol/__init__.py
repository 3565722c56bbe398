"""What crosses the wire between the coordinator and a registry."""
