"""`accelerate`: plans a program, and lowers its work on many slots as loops."""
