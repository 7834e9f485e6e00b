"""Steps of public libraries under `accelerate`, unmodified and as their tutorials run them."""
