"""Runs the work on many slots as loops over chunks of them, so that little is stored.

An *entry* is one position along the chunked axis: a slot, or a group of slots such as a node's
neighbours. An equation runs *whole* if it runs once on full arrays, outside the loops. A value is
*wide* if it takes many bytes for each entry, as a message does, and *narrow* if few, as a score.
"""
