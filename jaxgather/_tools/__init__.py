"""`explain` and `autotune`: what shows the choices of the compiler, and what overrules them."""
