"""Moves work from the slots to the rows of a table, where the slots outnumber the rows."""
