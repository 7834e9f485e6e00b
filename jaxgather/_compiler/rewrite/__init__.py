"""Rules that rewrite a program before its platform is known."""
