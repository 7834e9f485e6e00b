"""What a call means: accesses, jobs, the primitives and their rules. Nothing here runs one."""
