"""A Python call to a jaxpr and back: its leaves, its inner programs, and its sites."""
