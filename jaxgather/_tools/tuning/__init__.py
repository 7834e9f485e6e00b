"""`autotune`: settles the choices of one program by timing it."""
