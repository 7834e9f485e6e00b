"""Sparse gradients: `value_and_sparse_grad`, `SparseRows` and `sparse_update`."""
