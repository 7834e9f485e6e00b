"""Optimising rewrites. Each looks at one equation, and proposes others with the same meaning."""
