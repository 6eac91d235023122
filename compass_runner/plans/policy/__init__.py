"""The decisions about plans, as pure functions over plain values. None reads a store or a clock."""
