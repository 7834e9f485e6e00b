"""Fuses reductions with their gathers and scatters: reads each as a `Form`, and selects a job."""
