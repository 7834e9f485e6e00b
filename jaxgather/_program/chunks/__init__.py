"""Runs the work on many slots as loops over chunks of them, so that little is stored."""
