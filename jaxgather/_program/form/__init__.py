"""One form for the work around a gather or a scatter: lift it, simplify it, select a job."""
