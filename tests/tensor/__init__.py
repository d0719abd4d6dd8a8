"""csrc/tensor: views, storage, copies and moves."""
