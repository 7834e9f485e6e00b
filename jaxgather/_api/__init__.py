"""The public functions. Each checks its arguments and describes its work as one access."""
