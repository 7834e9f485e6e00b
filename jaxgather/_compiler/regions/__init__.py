"""Which values share an axis, and how a program runs with that axis at another length."""
