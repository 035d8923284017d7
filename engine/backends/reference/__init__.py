"""The readable definition of each op, in torch: the oracle for the other backends."""
